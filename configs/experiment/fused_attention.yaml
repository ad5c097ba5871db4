# @package _global_
# Hooks on a timm transformer's attn_drop never fire. Add modes.fast_path=true to see it skipped.
defaults:
  - override /model: deit_tiny

layers: [blocks.11.attn.attn_drop]
