"""Every configuration key, with its type and default. Lengths and budgets count tokens, never rows."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class RopeConfig:
    theta: float = 10000.0
    dims: int | None = None  # rotated dimensions of each head; None is all
    scaling: str = "none"  # none, linear, llama3 or yarn
    factor: float = 1.0
    original_length: int | None = None  # llama3 and yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None


@dataclass
class MoEConfig:
    experts: int = 0  # 0 is a dense model
    top_k: int = 2
    hidden: int = 0
    shared_hidden: int = 0  # width of all shared experts together
    dense_layers: list[int] = field(default_factory=list)
    router: str = "softmax"  # or sigmoid
    renormalize: bool = True
    scale: float = 1.0
    balance_loss: float = 0.0
    expert_bias: bool = False
    bias_rate: float = 1e-3


@dataclass
class ModelConfig:
    family: str | None = None  # the Hugging Face model type that the weights came from
    layers: int = 0
    hidden: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    ffn_hidden: int = 0
    vocab: int = 0
    max_length: int | None = None  # the context that the model was made for
    norm_eps: float = 1e-6
    q_norm: bool = False
    k_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False
    tied_head: bool = False
    window: int | None = None  # the backbone's sliding window
    windowed: list[bool] = field(default_factory=lambda: [True])  # which layers have it; repeats over the depth
    mirror_layers: int = 0
    init_std: float = 0.02
    rope: RopeConfig = field(default_factory=RopeConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)

    def window_of(self, layer: int) -> int | None:
        return self.window if self.windowed[layer % len(self.windowed)] else None

    def is_moe(self, layer: int) -> bool:
        return self.moe.experts > 0 and layer not in self.moe.dense_layers

    @property
    def rotary_dims(self) -> int:
        return self.head_dim if self.rope.dims is None else self.rope.dims


@dataclass
class HDConfig:
    layout: Any = "auto"  # a kind for each layer, or a rule: see method/layout.py
    window: int | None = None  # of local layers; None is the backbone's
    positions: str = "scaled"
    skip: bool = True


@dataclass
class StageConfig:
    name: str = ""
    streams: int = 1
    tokens: float = 0  # a float, so that 1e9 can be typed
    lr_factor: float = 1.0


@dataclass
class DataConfig:
    train: Any = None
    valid: Any = None
    tokenizer: str | None = None  # None is that of init.checkpoint, or bytes from scratch
    text_field: str = "text"
    seq_len: int = 256
    valid_fraction: float = 0.01  # of the documents, held out when `valid` is not set
    valid_sequences: int = 32
    cache_dir: str | None = None


@dataclass
class TrainConfig:
    steps: int | None = None
    progressive: bool = True
    global_batch: int = 8
    micro_batch: int | None = None  # None is as many sequences as make 4,096 rows, and 1 in a pipeline
    seed: int = 1234
    precision: str = "auto"
    recompute: bool = False
    valid_every: int = 200
    log_every: int = 10


@dataclass
class OptimConfig:
    lr: float | None = None  # None is base_lr × stage.lr_factor
    base_lr: float = 3e-4
    schedule: str = "cosine"
    warmup: float = 0.05  # this and the next two are fractions
    decay: float = 0.2
    final_lr_factor: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float = 1.0


@dataclass
class ParallelConfig:
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int | None = None  # None is 1 with expert parallelism, else tp
    split: Any = "balanced"  # balanced, even, or the number of layers in each pipeline chunk
    timeout_minutes: float = 30.0

    @property
    def expert_tp(self) -> int:
        return self.etp or (1 if self.ep > 1 else self.tp)


@dataclass
class CheckpointConfig:
    every: int = 500
    keep: int = 2


@dataclass
class RunConfig:
    dir: str = "runs/default"


@dataclass
class InitConfig:
    checkpoint: str | None = None


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    init: InitConfig = field(default_factory=InitConfig)
    stage: StageConfig = field(default_factory=StageConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    hd: HDConfig = field(default_factory=HDConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    stages: dict[str, Any] = field(default_factory=dict)  # stage name → keys that hold for that stage alone

    @property
    def step_tokens(self) -> int:
        return self.train.global_batch * self.data.seq_len

    @property
    def steps(self) -> int:
        return self.train.steps if self.train.steps is not None else -(-int(self.stage.tokens) // self.step_tokens)

    @property
    def peak_lr(self) -> float:
        return self.optim.lr if self.optim.lr is not None else self.optim.base_lr * self.stage.lr_factor
