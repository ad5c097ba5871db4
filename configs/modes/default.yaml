eval: true  # false runs the model in training mode
no_grad: auto  # auto builds a graph only where a gradient is asked for
fast_path: auto  # auto keeps fused kernels wherever they hide nothing asked for; true: as the model came; false: none
force_grad: false  # true takes gradients through the model's own no_grad() and detach()
