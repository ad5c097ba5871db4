# Attention probabilities (sample, head, query, key), and their gradient unless modes.no_grad=true.
attention: [attention, attention_gradient]
