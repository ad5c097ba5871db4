# torchvision's ViT-B/16, built on nn.MultiheadAttention. Try layers=encoder.layers.-1.self_attention
_target_: hookrun.models.from_torchvision.build
name: vit_b_16.IMAGENET1K_V1
