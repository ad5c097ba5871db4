# @package _global_
# Hooks inside nn.TransformerEncoder go quiet, or get NestedTensors, under eval() with no_grad().
defaults:
  - override /model: transformer_encoder
  - override /hook: [forward, attention]

layers: [encoder.layers.-1.self_attn]
modes:
  no_grad: true
