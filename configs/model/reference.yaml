# @package _global_
# The shape that `hdtrain bench` measures: a small Qwen3-MoE. By default layers 3, 7 and 11 are full.
model:
  family: qwen3_moe
  layers: 12
  hidden: 256
  heads: 8
  kv_heads: 2
  head_dim: 32
  vocab: 4096
  q_norm: true
  k_norm: true
  mirror_layers: 4
  moe:
    experts: 8
    top_k: 2
    hidden: 256
    balance_loss: 0.001
optim:
  base_lr: 1.0e-3
