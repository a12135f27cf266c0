# @package _global_
# The dense model of benchmarks/study.py: 0.2M parameters, on a BPE of 1,024 tokens.
model:
  layers: 4
  hidden: 48
  heads: 3
  kv_heads: 3
  head_dim: 16
  ffn_hidden: 128
  vocab: 1024
  init_std: 0.08
  rope:
    theta: 1000.0
hd:
  layout: every:2
optim:
  base_lr: 4.0e-3
