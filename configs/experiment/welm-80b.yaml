# @package _global_
# The paper's 80B run, from scratch. Only the two budgets marked "paper" are published.
defaults:
  - override /model: welm-80b
  - override /parallel: pp2-ep8  # the planner's, for 256 or more GPUs of 80 GiB
data:
  train: null  # yours, with its data.tokenizer
  seq_len: 8192  # assumed for the base; the paper trained HD4 at 32K, and then at 256K
train:
  global_batch: 1024  # assumed
stages:
  hd1: {stage: {tokens: 20.39e+12}}  # paper
  hd2: {stage: {tokens: 1.0e+11}}  # assumed
  hd4: {stage: {tokens: 1.07e+12}}  # paper; assumed not to include hd2
  hd8: {stage: {tokens: 1.0e+11}}  # assumed
