# @package _global_
# The model that the paper probes: Qwen3-8B-Base, grown to n=8. All else here is assumed, the default hd.layout too.
defaults:
  - override /parallel: tp2-cp2-pp2  # the planner's, for 8 or more GPUs of 80 GiB
init:
  checkpoint: Qwen/Qwen3-8B-Base
data:
  train: null  # yours
  seq_len: 8192
train:
  global_batch: 512
stages:
  hd1: {stage: {tokens: 1.8e+11}}  # paper: the baseline
  hd2: {stage: {tokens: 7.5e+10}}  # paper
  hd4: {stage: {tokens: 7.5e+10}}  # paper
  hd8: {stage: {tokens: 3.7e+10}}  # paper
