# Your own Dataset: dataset=custom dataset.factory=my_data.py:build
# The factory is called with dataset.kwargs.
_target_: hookrun.data.custom.open_custom
factory: null
