# @package _global_
# A tensor hook fires on some blocks and not on others, and gets None for an LSTM's hidden state.
defaults:
  - override /model: custom
  - override /dataset: synthetic

model:
  factory: hookrun.models.puzzles:TwoBranches
dataset:
  shape: [3, 32, 32]
layers: [main, side, lstm]
