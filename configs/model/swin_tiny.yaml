# Swin-Tiny, with attention in windows. Try layers=layers.3.blocks.1
_target_: hookrun.models.from_timm.build
name: swin_tiny_patch4_window7_224.ms_in1k
