# Any timm model: model=timm model.name=convnext_tiny, or just model=convnext_tiny
_target_: hookrun.models.from_timm.build
name: null
