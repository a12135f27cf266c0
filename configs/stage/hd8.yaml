# @package _global_
stage:
  name: hd${stage.streams}
  streams: 8
  tokens: 40000
  lr_factor: 0.2
optim:
  warmup: 0.1
