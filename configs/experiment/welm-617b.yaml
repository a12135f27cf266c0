# @package _global_
# The paper's 617B run, from scratch, which ends at hd4. Only the two budgets marked "paper" are published.
defaults:
  - override /model: welm-617b
  - override /parallel: tp4-pp16-ep16  # the planner's, for 1,024 or more GPUs of 80 GiB
data:
  train: null  # yours, with its data.tokenizer
  seq_len: 8192  # assumed for the base; the paper trained HD4 at 32K, and then at 256K
train:
  global_batch: 2048  # assumed
stages:
  hd1: {stage: {tokens: 17.06e+12}}  # paper
  hd2: {stage: {tokens: 1.0e+11}}  # assumed
  hd4: {stage: {tokens: 0.90e+12}}  # paper; assumed not to include hd2
