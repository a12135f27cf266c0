# @package _global_
stage:
  name: hd${stage.streams}
  streams: 2
  tokens: 80000
  lr_factor: 0.5
optim:
  warmup: 0.1
