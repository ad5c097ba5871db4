# The root config. Every key is described in docs/configuration.md; `hookrun --cfg job` prints their values.
defaults:
  - schema  # every key with its default, from hookrun/common/schema.py
  - _self_
  - dataset: auto
  - model: deit_tiny
  - hook: tensor
  - modes: default
  - edit: none

layers: null  # a name, a pattern or a list; unset, the last layer whose positions reach the target
target: predicted  # what is differentiated: predicted, label, loss, sum, a class, logit(X)-logit(Y), file.py:fn, ...
reduce: none  # over positions or tokens: none, mean, max, cls, last, pool:4, ...
attribution: []  # gradcam, integrated_gradients, rollout, ...
metrics: []  # deletion, insertion, randomization
output: null  # unset, results.h5 in hydra.run.dir

hydra:
  job:
    name: hookrun
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: ${hydra.run.dir}
