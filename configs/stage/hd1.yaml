# @package _global_
stage:
  name: hd${stage.streams}
  streams: 1
  tokens: 200000
  lr_factor: 1.0
optim:
  warmup: 0.05
