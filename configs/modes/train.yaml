# Training mode: dropout is on, batch norm couples the samples, and auxiliary heads run.
eval: false
