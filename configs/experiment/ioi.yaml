# @package _global_
# Which of GPT-2's 144 heads find the indirect object? Each in turn is patched from a prompt with other names.
# Add edit.estimate=true for a quick estimate, or edit.freeze=[transformer.h.*.attn,transformer.h.*.mlp] for direct effects.
defaults:
  - override /model: hf
  - override /hook: none
  - override /edit: patch

model:
  name: openai-community/gpt2
dataset:
  path: ${hookrun.packaged:experiment/ioi.jsonl}
target: logit(answer)-logit(wrong)
edit:
  source: corrupt

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      edit.layer: glob(transformer.h.*.attn)
      edit.head: range(12)
