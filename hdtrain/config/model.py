"""The keys that say what the model is."""

from dataclasses import dataclass, field
from typing import Any

from hdtrain.config.fields import choice, from_zero


@dataclass
class RopeConfig:
    theta: float = 10000.0
    dims: int | None = from_zero(None)  # rotated dimensions of each head; None is all
    scaling: str = choice("none", "linear", "llama3", "yarn")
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
    experts: int = from_zero(0)  # 0 is a dense model
    top_k: int = 2
    hidden: int = from_zero(0)
    shared_hidden: int = from_zero(0)  # width of all shared experts together
    dense_layers: list[int] = field(default_factory=list)
    router: str = choice("softmax", "sigmoid")
    renormalize: bool = True
    scale: float = 1.0
    balance_loss: float = from_zero(0.0)
    expert_bias: bool = False
    bias_rate: float = from_zero(1e-3)


@dataclass
class ModelConfig:
    family: str | None = None  # the Hugging Face model type that the weights came from
    layers: int = 0
    hidden: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    ffn_hidden: int = from_zero(0)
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
    mirror_layers: int = from_zero(0)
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
    positions: str = choice("scaled", "physical")
    skip: bool = True
    supervise: str = choice("final", "all", "sum")
    kv: str = choice("separate", "shared")
