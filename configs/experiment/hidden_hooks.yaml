# @package _global_
# Where are the hooks in this model, and who put them there? Run `hookrun hooks +experiment=hidden_hooks`.
defaults:
  - override /model: custom
  - override /dataset: synthetic

model:
  factory: hookrun.models.puzzles:Hooked
dataset:
  shape: [3, 32, 32]
layers: [features]
