# @package _global_
# The shape of Qwen3-1.7B-Base, with random weights. For the trained model, use init.checkpoint=Qwen/Qwen3-1.7B-Base.
model:
  family: qwen3
  layers: 28
  hidden: 2048
  heads: 16
  kv_heads: 8
  head_dim: 128
  ffn_hidden: 6144
  vocab: 151936
  max_length: 32768
  tied_head: true
  q_norm: true
  k_norm: true
  rope:
    theta: 1.0e+6
