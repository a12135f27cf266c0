"""The keys that say what the model is."""

from dataclasses import dataclass, field, replace
from typing import Any

from hdtrain.config.fields import choice, from_zero
from hdtrain.config.resume_rules import Incidental, PerStage, Steering


@dataclass
class RopeConfig:
    theta: float = 10000.0  # the base
    dims: int | None = from_zero(None)  # rotated dimensions of each head; None is all
    scaling: str = choice("none", "linear", "llama3", "yarn")  # the rule that stretches the context
    factor: float = 1.0  # by how much it stretches
    original_length: int | None = None  # the context before, for llama3 and yarn
    low_freq_factor: float = 1.0  # for llama3
    high_freq_factor: float = 4.0  # for llama3
    beta_fast: float = 32.0  # for yarn
    beta_slow: float = 1.0  # for yarn
    truncate: bool = True  # yarn rounds its range of dimensions
    attention_factor: float | None = None  # yarn's factor on cos and sin; None follows from `factor`
    layers: list[bool] = field(default_factory=lambda: [True])  # which layers have RoPE; repeats over the depth
    windowed_theta: float | None = None  # windowed layers have this base and no scaling; None is as the others
    mscale: Incidental[float | None] = None  # as in Transformers; only says how attention_factor follows a new `factor`
    mscale_all_dim: Incidental[float | None] = None  # the same, also for the model.attention_scale of latent attention
    share: float = 1.0  # of the pairs, the fastest, that turn at all; windowed_theta's layers turn every pair


@dataclass
class LatentConfig:
    kv_rank: int = from_zero(0)  # width of the latent of K and V; 0 is grouped-query attention
    q_rank: int = from_zero(0)  # width of the latent of Q; 0 projects Q directly
    value_dim: int = from_zero(0)  # size of a head of V, at most model.head_dim
    interleaved_rope: bool = True  # RoPE pairs neighbouring dimensions, not the two halves


@dataclass
class GlobalAttentionConfig:
    head_dim: int | None = None  # in layers without a window; None is model.head_dim
    kv_heads: int | None = None  # in those layers; None is model.kv_heads
    values_from_keys: bool = False  # in those layers, K's projection also gives V


class RecurrentConfig:
    """The section of a mixer that keeps a running state."""

    layers: list[bool]


@dataclass
class DeltaNetConfig(RecurrentConfig):
    layers: list[bool] = field(default_factory=lambda: [False])  # which layers are DeltaNet; repeats over the depth
    key_heads: int = 16  # heads of Q and K
    value_heads: int = 32  # heads of V, a multiple of key_heads
    key_dim: int = 128  # size of a head of Q or K
    value_dim: int = 128  # size of a head of V
    conv_size: int = 4  # tokens that the convolution spans


@dataclass
class MambaConfig(RecurrentConfig):
    layers: list[bool] = field(default_factory=lambda: [False])  # which layers are Mamba-2; repeats over the depth
    heads: int = 128  # all share one B and one C
    head_dim: int = 64  # size of a head of x
    state_dim: int = 128  # size of B and of C
    conv_size: int = 4  # tokens that the convolution spans


@dataclass
class MoEConfig:
    experts: int = from_zero(0)  # routed experts; 0 is a dense model
    top_k: int = 2  # experts for each row
    hidden: int = from_zero(0)  # width of an expert
    shared_hidden: int = from_zero(0)  # width of all shared experts together
    dense_layers: list[int] = field(default_factory=list)  # layers that have a dense MLP instead
    router: str = choice("softmax", "sigmoid")  # how logits become scores
    renormalize: bool = True  # make the chosen scores sum to 1
    scale: float = 1.0  # on the chosen scores
    balance_loss: Steering[float] = from_zero(0.0)  # coefficient of the balance loss
    expert_bias: bool = False  # a float32 bias that only steers the choice, and follows the load
    bias_rate: Steering[float] = from_zero(1e-3)  # how far that bias moves in a step; a tuning stage takes 0
    shared_gate: bool = False  # a sigmoid gate on the shared experts' output
    groups: int = 1  # equal groups of experts, each ranked by its two best scores
    top_groups: int = 1  # groups from which a row may choose
    linear_bias: bool = False  # trained biases in the router and in the routed experts' linears
    own_norms: bool = False  # the router, the experts and the shared MLP have their own norms, and experts a scale
    # Not compared, as a model computes the same with either.
    balance_over: Steering[str] = choice("sequence", "batch", compare=False)  # balance a sequence, or the global batch


@dataclass
class ModelConfig:
    family: str | None = None  # the Hugging Face model type that the weights came from
    layers: int = 0  # the depth
    hidden: int = 0  # the width
    heads: int = 0  # heads of Q
    kv_heads: int = 0  # heads of K and V
    head_dim: int = 0  # size of a head of Q or K
    ffn_hidden: int = from_zero(0)  # width of a dense MLP
    vocab: int = 0  # rows of each embedding table
    max_length: Steering[int | None] = None  # the context that the model was made for
    norm_eps: float = 1e-6  # of the RMS norms
    q_norm: bool = False  # an RMS norm on Q, before RoPE
    k_norm: bool = False  # an RMS norm on K, before RoPE
    qkv_bias: bool = False  # biases in attention's input projections
    output_bias: bool = False  # a bias in its output projection
    output_gate: bool = False  # a sigmoid gate on each head's output, projected from the attention input
    tied_head: bool = False  # the head is the first embedding table
    window: PerStage[int | None] = None  # the backbone's sliding window, in tokens
    windowed: PerStage[list[bool]] = field(default_factory=lambda: [True])  # which layers have it; repeats over depth
    mirror_layers: PerStage[int] = from_zero(0)  # the last so many layers take K and V from the first, in reverse order
    init_std: Steering[float] = 0.02  # of fresh weights
    rope: PerStage[RopeConfig] = field(default_factory=RopeConfig)
    moe: MoEConfig = field(default_factory=MoEConfig)
    norm_position: str = choice("pre", "post", "sandwich")  # norms on each part's input, its output, or both
    zero_centered_norms: bool = False  # a norm multiplies by 1 + its weight
    qk_norm_across_heads: bool = False  # q_norm and k_norm span all heads, not each
    elementwise_gate: bool = False  # the output gate has a value for each dimension, not for each head
    attention_scale: PerStage[float | None] = None  # on the scores; None is 1 / √head_dim
    attention_sinks: bool = False  # each head has a trained score that joins its softmax, with no value
    embedding_scale: float = 1.0  # on the embeddings, but not on a tied head
    activation: str = choice("silu", "gelu_tanh", "clamped_swiglu")  # of every MLP's gate
    swiglu_alpha: float = 1.702  # clamped_swiglu is gate · sigmoid(alpha · gate) · (up + 1)
    swiglu_limit: float = 7.0  # where clamped_swiglu clamps gate and up
    latent: LatentConfig = field(default_factory=LatentConfig)
    deltanet: DeltaNetConfig = field(default_factory=DeltaNetConfig)
    mamba: MambaConfig = field(default_factory=MambaConfig)
    global_attention: GlobalAttentionConfig = field(default_factory=GlobalAttentionConfig)
    v_norm: bool = False  # an RMS norm without a weight on each head of V
    query_growth: float = from_zero(0.0)  # Q is scaled by 1 + this · log(1 + ⌊position / query_growth_length⌋)
    query_growth_length: int = 16384  # positions in each step of that scale
    residual_scale: float = 1.0  # on each part's output, before it is added to the residual
    layer_scalars: bool = False  # each layer's output is multiplied by a stored number, which is not trained
    logit_scale: float = 1.0  # on the logits
    logit_cap: float | None = None  # logits become cap · tanh(logit / cap)

    def of_layer(self, layer: int) -> "ModelConfig":
        """With the heads that this layer has."""
        own = self.global_attention
        if own == GlobalAttentionConfig():
            return self
        if self.window_of(layer):
            return replace(self, global_attention=GlobalAttentionConfig())
        return replace(self, head_dim=own.head_dim or self.head_dim, kv_heads=own.kv_heads or self.kv_heads)

    def recurrent_sections(self) -> dict[str, RecurrentConfig]:
        return {name: getattr(self, name) for name in _RECURRENT_SECTIONS}

    def recurrent_mixer(self, layer: int) -> str | None:
        """The name of the section that has this layer."""
        return next((name for name, each in self.recurrent_sections().items() if _in_pattern(each.layers, layer)), None)

    def window_of(self, layer: int) -> int | None:
        return self.window if _in_pattern(self.windowed, layer) and not self.recurrent_mixer(layer) else None

    def rope_of(self, layer: int) -> RopeConfig | None:
        rope = self.rope
        if self.recurrent_mixer(layer) or not self.rotary_dims or not _in_pattern(rope.layers, layer):
            return None
        return RopeConfig(rope.windowed_theta, rope.dims) if rope.windowed_theta and self.window_of(layer) else rope

    def is_moe(self, layer: int) -> bool:
        return self.moe.experts > 0 and layer not in self.moe.dense_layers

    @property
    def rotary_dims(self) -> int:
        return self.head_dim if self.rope.dims is None else self.rope.dims

    @property
    def query_factor(self) -> float:
        """On Q, so that kernels with the usual scale give `attention_scale`."""
        return 1.0 if self.attention_scale is None else self.attention_scale / self.head_dim**-0.5


_RECURRENT_SECTIONS = [name for name, value in vars(ModelConfig()).items() if isinstance(value, RecurrentConfig)]


def _in_pattern(pattern: list[bool], layer: int) -> bool:
    return pattern[layer % len(pattern)]


@dataclass
class HDConfig:
    layout: Any = "auto"  # intra, local or full for each layer, or a rule such as every:4
    window: int | None = None  # of local layers; None is the backbone's
    positions: str = choice("scaled", "physical")  # in cross-stream layers, row p is at p / n or at p
    skip: Incidental[bool] = True  # compute only the rows that the loss depends on
    supervise: str = choice("final", "all", "sum")  # which streams have a loss; all and sum are ablations
    kv: str = choice("separate", "shared_intra", "shared")  # shared_intra is the paper's ablation; shared goes further
