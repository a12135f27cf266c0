# @package _global_
# Streams that serve at the base's cost. The best settings in docs/results.md, found on one small model.
hd:
  kv: shared
optim:
  table_lr_factor: 15.0
  table_weight_decay: 0.0
