"""Gemma 4, dense or with experts. Not the small models, which have embeddings for each layer."""

from typing import Any

from hdtrain.config.model import GlobalAttentionConfig, ModelConfig
from hdtrain.errors import require
from hdtrain.families.family import ATTENTION_BIAS, Family, Joined
from hdtrain.families.gemma3_text import Gemma3
from hdtrain.families.rope import proportional_by_layer_type, read_proportional
from hdtrain.families.windows import layer_types, read_layer_types

_OF_THE_SMALL_ONES = {
    "hidden_size_per_layer_input": "such embeddings hold half of the model's parameters, and the method does not "
    "say whether streams share them",
    "num_kv_shared_layers": "these layers read another's finished K and V, while KV-Mirror projects its own",
}
_EXPERTS = {"experts": "num_experts", "top_k": "top_k_experts", "hidden": "moe_intermediate_size"}


class Gemma4(Family):
    name, wrapper = "gemma4_text", "gemma4"
    keys = {**ATTENTION_BIAS, "logit_cap": "final_logit_softcapping"}
    always = {**Gemma3.always, "zero_centered_norms": False, "v_norm": True, "layer_scalars": True}
    only = {**Gemma3.only, "use_bidirectional_attention": ("vision",)}  # that one is among an image's tokens alone
    also_reads = (
        *(*_OF_THE_SMALL_ONES, "vocab_size_per_layer_input", "use_double_wide_mlp", "sliding_window", "layer_types"),
        *("attention_k_eq_v", "global_head_dim", "num_global_key_value_heads", "per_layer_config"),
        *("enable_moe_block", *_EXPERTS.values()),
    )
    names = {
        **Gemma3.names,
        **{f"shared.{name}": f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
        **{"router": "router.proj.weight", "router_norm": "router.scale", "router_scales": "router.per_expert_scale"},
        "mlp_norm_of_experts": "pre_feedforward_layernorm_2.weight",
        "mlp_post_norm_of_shared": "post_feedforward_layernorm_1.weight",
        "mlp_post_norm_of_experts": "post_feedforward_layernorm_2.weight",
    }
    scales_windowed_rope = False

    def joined(self, model: ModelConfig) -> list[Joined]:
        gate_and_up = Joined("experts.gate_up_proj", ["experts.*.gate", "experts.*.up"])
        return [gate_and_up, Joined("experts.down_proj", ["experts.*.down"])]

    def setting(self, hf: Any, key: str) -> Any:
        """As in a windowed layer. Transformers will not give one size for layers that differ."""
        return vars(hf).get(key)

    def read(self, hf: Any, model: ModelConfig) -> None:
        for key, reason in _OF_THE_SMALL_ONES.items():
            value = self.setting(hf, key)
            require(not value, f"{key}={value}, of Gemma 4 E2B and E4B, is refused: {reason}.")
        read_layer_types(hf, model)
        model.rope = read_proportional(hf)
        model.attention_scale, model.embedding_scale = 1.0, model.hidden**0.5
        heads = [(each.head_dim, each.num_key_value_heads) for each in hf.per_layer_config]
        model.global_attention = GlobalAttentionConfig(*heads[-1], values_from_keys=hf.attention_k_eq_v)
        ours = [(each.head_dim, each.kv_heads) for each in map(model.of_layer, range(model.layers))]
        require(heads == ours, "per_layer_config is supported only where all full_attention layers differ alike.")
        if self.setting(hf, "enable_moe_block"):
            vars(model.moe).update({ours: getattr(hf, theirs) for ours, theirs in _EXPERTS.items()})
            model.moe.shared_hidden, model.moe.own_norms = model.ffn_hidden, True

    def write(self, model: ModelConfig) -> dict[str, Any]:
        own, moe = model.global_attention, model.moe
        return layer_types(model) | {
            **{"hidden_activation": "gelu_pytorch_tanh", "rope_parameters": proportional_by_layer_type(model)},
            **{"global_head_dim": own.head_dim or model.head_dim, "num_global_key_value_heads": own.kv_heads},
            **{"attention_k_eq_v": own.values_from_keys, "enable_moe_block": bool(moe.experts)},
            **dict.fromkeys(_OF_THE_SMALL_ONES, 0),
            **{theirs: getattr(moe, ours) for ours, theirs in _EXPERTS.items() if moe.experts},
        }
