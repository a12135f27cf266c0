# @package _global_
# The model that the paper probes: Qwen3-8B-Base, grown to n=8. All else here is assumed, the default hd.layout too.
defaults:
  - override /parallel: tp4  # for 8 or more GPUs of 80 GiB
init:
  checkpoint: Qwen/Qwen3-8B-Base
data:
  train: null  # yours
  seq_len: 8192
train:
  global_batch: 512
  recompute: true
stages:
  hd1: {stage: {tokens: 6.0e+10}}  # the baseline: as many tokens as the three others together
  hd2: {stage: {tokens: 2.0e+10}}
  hd4: {stage: {tokens: 2.0e+10}}
  hd8: {stage: {tokens: 2.0e+10}}
