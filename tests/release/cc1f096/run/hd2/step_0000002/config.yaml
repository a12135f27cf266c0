run:
  dir: run
init:
  checkpoint: null
stage:
  name: hd2
  streams: 2
  keep_streams: false
  tokens: 80000.0
  lr_factor: 0.5
model:
  family: null
  layers: 3
  hidden: 8
  heads: 2
  kv_heads: 1
  head_dim: 4
  ffn_hidden: 256
  vocab: 257
  max_length: null
  norm_eps: 1.0e-06
  q_norm: true
  k_norm: true
  qkv_bias: false
  output_bias: false
  output_gate: true
  tied_head: true
  window: null
  windowed:
  - false
  - true
  - false
  mirror_layers: 1
  init_std: 0.02
  rope:
    theta: 10000.0
    dims: null
    scaling: none
    factor: 1.0
    original_length: null
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    beta_fast: 32.0
    beta_slow: 1.0
    truncate: true
    attention_factor: null
  moe:
    experts: 2
    top_k: 2
    hidden: 4
    shared_hidden: 4
    dense_layers: []
    router: sigmoid
    renormalize: true
    scale: 1.0
    balance_loss: 0.01
    expert_bias: true
    bias_rate: 0.001
hd:
  layout:
  - local
  - intra
  - full
  window: 4
  positions: scaled
  skip: true
  supervise: final
  kv: separate
data:
  train: prepared
  valid: null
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
  startup_check: true
  peak_tflops: null
  profile_step: null
  valid_every: 200
  log_every: 10
optim:
  lr: null
  base_lr: 0.003
  schedule: cosine
  warmup: 0.1
  decay: 0.2
  final_lr_factor: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 0.0001
  weight_decay: 0.1
  clip: 1.0
parallel:
  tp: 1
  pp: 1
  vpp: 1
  ep: 1
  etp: null
  split: balanced
  overlap: auto
  timeout_minutes: 30.0
checkpoint:
  every: 2
  minutes: 30.0
  keep: 2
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
stages: {}
