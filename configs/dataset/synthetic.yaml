# Seeded random inputs: 16 of them, or dataset.limit.
_target_: hookrun.data.synthetic.open_synthetic
shape: null  # of one sample; unset: the model's own
