# An .npy, .npz, .pt, .safetensors or .h5 file whose first axis is the sample.
_target_: hookrun.data.arrays.open_arrays
path: null
