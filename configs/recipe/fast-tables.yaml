# @package _global_
# The best expansion in docs/results.md, found on one small model with an untied head. Run a trial before you rely on it.
train:
  table_noise: 1.0
optim:
  table_lr_factor: 15.0
  table_weight_decay: 0.0
hd:
  layout: full  # attention costs n² in every layer: ask `hdtrain plan` at long context
