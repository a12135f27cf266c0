"""What a family says: how its config.json and its tensor names map to ours, in both directions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.balance import balance_loss_of, router_aux_loss_coef
from hdtrain.families.rope import read_rope, rope_parameters
from hdtrain.spec.layer import MIXERS

DEFAULT_CONTEXT = 2048  # Transformers needs a number where a model states none

Settings = Mapping[str, Any]

# Ours → Transformers'. Within a layer, `*` stands for an expert's number.
COMMON_KEYS = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "ffn_hidden": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tied_head": "tie_word_embeddings",
}
ATTENTION_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
COMMON_NAMES = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "attention_post_norm": "attention_output_layernorm.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
    **{name: f"self_attn.{name}_proj.weight" for name in ("q", "k", "v", "o", "q_down", "kv_down", "kv_up")},
    **{f"{name}_bias": f"self_attn.{name}_proj.bias" for name in ("q", "k", "v", "o", "q_down", "kv_down")},
    **{f"{name}_norm": f"self_attn.{name}_norm.weight" for name in ("q", "k", "q_down", "kv_down")},
    "output_gate": "self_attn.gate_proj.weight",
    "output_gate_bias": "self_attn.gate_proj.bias",
    "sinks": "self_attn.sinks",
    **{ours: theirs for mixer in MIXERS for ours, theirs in mixer.names.items()},
    **{f"mlp.{name}": f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    **{f"shared.{name}": f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")},
    **{f"experts.*.{name}": f"mlp.experts.*.{name}_proj.weight" for name in ("gate", "up", "down")},
    **{f"experts.*.{name}_bias": f"mlp.experts.*.{name}_proj.bias" for name in ("gate", "up")},
    "router": "mlp.gate.weight",
    "router_bias": "mlp.gate.bias",
    "expert_bias": "mlp.expert_bias",
    "down_biases": "mlp.down_biases",
    "shared_gate": "mlp.shared_expert_gate.weight",
    "router_norm": "mlp.router_norm.weight",
    "router_scales": "mlp.expert_scales",
    "mlp_norm_of_experts": "mlp.experts_norm.weight",
    "mlp_post_norm_of_experts": "mlp.experts_post_norm.weight",
    "mlp_post_norm_of_shared": "mlp.shared_post_norm.weight",
    "layer_scalar": "layer_scalar",
}


@dataclass(frozen=True)
class Joined:
    """One tensor of a layer that holds several of ours, one below the other. Experts' parts are also stacked."""

    name: str
    parts: Sequence[str]
    groups: int = 1  # the parts take turns this many times, such as once for each head
    transposed: bool = False  # stored as [inputs, outputs]
    convolution: bool = False  # stored as [channels, 1, size]


# How Transformers 5 holds any family's experts in memory, and saves them if told not to keep the original format.
STACKED_EXPERTS = (
    Joined("mlp.experts.gate_up_proj", ["experts.*.gate", "experts.*.up"]),
    Joined("mlp.experts.down_proj", ["experts.*.down"]),
)


class Family:
    """By itself it is Llama without biases. A subclass says what differs, and leaves the rest."""

    name = ""  # its `model_type`, and the name of its module
    wrapper = ""  # the multimodal model type that has it as its `text_config`, if any
    keys: Mapping[str, str] = {}  # ours → theirs, for settings that are copied as they are
    always: Settings = {}  # our keys that have one value in all its models
    only: Mapping[str, tuple[Any, ...]] = {}  # their keys of which we support these values alone
    also_reads: tuple[str, ...] = ()  # their other keys that `read` or Transformers' config class accounts for
    names: Mapping[str, str] = {}  # ours → theirs, within a layer
    names_when_stacked: Mapping[str, str] | None = None  # if other, where experts are saved as held in memory
    known_as = ""  # the type under which Transformers has it, if that is another
    partial_rope = False  # whether Transformers obeys its `partial_rotary_factor`
    scales_windowed_rope = True  # whether a RoPE scaling also holds in its sliding-window layers

    @property
    def transformers_type(self) -> str:
        return self.known_as or self.name

    def read(self, hf: Any, model: ModelConfig) -> None:
        """Completes `model`, which has what `keys` and `always` give, from Transformers' config object."""
        model.rope = read_rope(hf.rope_parameters, hf, model.head_dim if self.partial_rope else None)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """The inverse of `read`. It may be inexact: an export is plain only if reading it gives the model back."""
        partial = {"partial_rotary_factor": model.rotary_dims / model.head_dim} if self.partial_rope else {}
        return {"hidden_act": "silu", "rope_parameters": rope_parameters(model.rope) | partial}

    def names_of(self, model: ModelConfig) -> dict[str, str]:
        return {**COMMON_NAMES, **self.names}

    def joined(self, model: ModelConfig) -> list[Joined]:
        """These win over `names`, in the layers that have their parts."""
        return []

    def setting(self, hf: Any, key: str) -> Any:
        return getattr(hf, key, None)

    def model_config(self, hf: Any) -> ModelConfig:
        model = ModelConfig(family=self.name)
        copied = {ours: self.setting(hf, theirs) for ours, theirs in {**COMMON_KEYS, **self.keys}.items()}
        for key, value in {**copied, **self.always}.items():
            if value is not None:
                *sections, last = key.split(".")
                setattr(reduce(getattr, sections, model), last, value)
        model.kv_heads = model.kv_heads or model.heads
        model.head_dim = model.head_dim or model.hidden // model.heads
        self.read(hf, model)
        model.moe.balance_loss = balance_loss_of(model.moe.balance_loss, model)
        return model

    def hf_config(self, model: ModelConfig) -> dict[str, Any]:
        """The nearest that this family comes to `model`."""
        keys = {**COMMON_KEYS, **self.keys}
        copied: dict[str, Any] = {theirs: reduce(getattr, ours.split("."), model) for ours, theirs in keys.items()}
        if "moe.balance_loss" in keys:
            copied[keys["moe.balance_loss"]] = router_aux_loss_coef(model)
        context = {"max_position_embeddings": model.max_length or DEFAULT_CONTEXT}
        return copied | context | {"initializer_range": model.init_std, "use_cache": True} | self.write(model)
