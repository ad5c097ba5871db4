# The kind is taken from what dataset.path points at, or from dataset.factory.
# With neither: photographs, sentences or synthetic sequences, whichever the model takes.
_target_: hookrun.data.auto.open_auto
