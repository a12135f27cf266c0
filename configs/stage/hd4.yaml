# @package _global_
stage:
  name: hd${stage.streams}
  streams: 4
  tokens: 60000
  lr_factor: 0.3
optim:
  warmup: 0.1
