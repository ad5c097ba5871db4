# DeiT-Tiny: 12 blocks, 5.7 million parameters. Try layers=blocks.11.attn
_target_: hookrun.models.from_timm.build
name: deit_tiny_patch16_224.fb_in1k
