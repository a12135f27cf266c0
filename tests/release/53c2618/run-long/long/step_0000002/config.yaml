run:
  dir: run-long
init:
  checkpoint: base-latent
stage:
  name: long
  streams: 1
  keep_streams: true
  tokens: 1000000000.0
  lr_factor: 0.2
  extend_context: true
model:
  family: deepseek_v3
  layers: 2
  hidden: 8
  heads: 2
  kv_heads: 2
  head_dim: 16
  ffn_hidden: 8
  vocab: 257
  max_length: 16
  norm_eps: 0.001
  q_norm: false
  k_norm: false
  qkv_bias: true
  output_bias: true
  output_gate: false
  tied_head: false
  window: null
  windowed:
  - true
  mirror_layers: 0
  init_std: 0.02
  rope:
    theta: 700.0
    dims: 6
    scaling: yarn
    factor: 4.0
    original_length: 4
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    beta_fast: 32.0
    beta_slow: 1.0
    truncate: true
    attention_factor: 1.0
    layers:
    - true
    windowed_theta: null
  moe:
    experts: 12
    top_k: 3
    hidden: 8
    shared_hidden: 16
    dense_layers:
    - 0
    - 1
    router: sigmoid
    renormalize: true
    scale: 1.7
    balance_loss: 0.0
    expert_bias: true
    bias_rate: 0.001
    shared_gate: false
    groups: 4
    top_groups: 2
    linear_bias: false
  norm_position: pre
  zero_centered_norms: false
  qk_norm_across_heads: false
  elementwise_gate: false
  attention_scale: 0.28585849156279275
  attention_sinks: false
  embedding_scale: 1.0
  activation: silu
  swiglu_alpha: 1.702
  swiglu_limit: 7.0
  latent:
    kv_rank: 14
    q_rank: 20
    value_dim: 12
    interleaved_rope: true
  deltanet:
    layers:
    - false
    key_heads: 16
    value_heads: 32
    key_dim: 128
    value_dim: 128
    conv_size: 4
hd:
  layout: auto
  window: null
  positions: scaled
  skip: true
  supervise: final
  kv: separate
data:
  train: prepared
  valid: null
  valid_sets: {}
  tokenizer: null
  text_field: text
  chat: false
  chat_template: null
  skip_bad_records: false
  seq_len: 16
  valid_fraction: 0.1
  valid_sequences: 2
  cache_dir: null
train:
  steps: 4
  progressive: true
  global_batch: 2
  micro_batch: null
  seed: 1234
  precision: auto
  recompute: false
  attention: auto
  transformer_engine: auto
  fuse: auto
  startup_check: true
  peak_tflops: 1.0
  profile_step: null
  table_noise: 0.0
  valid_every: 200
  log_every: 10
optim:
  lr: 0.01
  base_lr: 5.0e-05
  schedule: cosine
  warmup: 0.03
  warmup_steps: null
  decay: 0.2
  final_lr_factor: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 0.0001
  weight_decay: 0.1
  clip: 1.0
  z_loss: 0.0
  table_lr_factor: 1.0
  table_weight_decay: null
  frozen: []
  frozen_steps: null
parallel:
  tp: 1
  pp: 1
  vpp: 1
  ep: 1
  etp: null
  split: balanced
  overlap: auto
  timeout_minutes: 30.0
  cp: 1
checkpoint:
  every: 2
  minutes: 30.0
  keep: 2
  milestones: []
  milestone_every: 0
failures:
  most_in_a_row: 5
  spike_factor: null
  spike_window: 32
wandb:
  project: null
  entity: null
  group: null
  tags: []
  mode: auto
tensorboard:
  enabled: false
cluster:
  nodes: 1
  gpus_per_node: null
  gpu_type: null
  ranks_per_node: null
  cpus_per_rank: null
  memory: null
  partition: null
  account: null
  qos: null
  time: null
  stop_seconds: 600
  sbatch_options: []
  srun_options: []
  setup: []
  python: null
  container:
    runtime: none
    image: null
    mounts: []
    options: []
  gpu_memory: 80.0
stages: {}
