# @package _global_
# Supervised fine-tuning of init.checkpoint, at its own n, on the conversations in data.train.
stage:
  name: sft
  keep_streams: true
  tokens: 1000000
  lr_factor: 0.2
data:
  chat: true
  seq_len: 2048
optim:
  warmup: 0.03
