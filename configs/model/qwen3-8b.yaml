# @package _global_
# The shape of Qwen3-8B-Base, with random weights. For the trained model, use init.checkpoint=Qwen/Qwen3-8B-Base.
model:
  family: qwen3
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
  head_dim: 128
  ffn_hidden: 12288
  vocab: 151936
  max_length: 32768
  q_norm: true
  k_norm: true
  rope:
    theta: 1.0e+6
