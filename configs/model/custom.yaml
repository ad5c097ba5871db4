# Your own nn.Module: model=custom model.factory=my_model.py:build
# The factory is called with model.kwargs.
_target_: hookrun.models.custom.build
factory: null
