# @package _global_
# A backward hook is never called on a frozen backbone, or raises on its in-place operations.
# Add model.kwargs.backbone_no_grad=true for a model that turns the graph off itself.
defaults:
  - override /model: custom
  - override /dataset: custom
  - override /hook: [tensor, full_backward]

model:
  factory: hookrun.models.puzzles:TwoInputs
dataset:
  factory: hookrun.models.puzzles:images_and_numbers
layers: [backbone.layer4, backbone.layer4.1.bn2]
