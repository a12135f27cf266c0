"""Gemma 3."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import ATTENTION_BIAS, Family
from hdtrain.families.rope import read_rope_by_layer_type, rope_by_layer_type
from hdtrain.families.windows import layer_types, read_layer_types


class Gemma3(Family):
    name, wrapper = "gemma3_text", "gemma3"
    keys = ATTENTION_BIAS
    always = {
        **dict.fromkeys(("q_norm", "k_norm", "zero_centered_norms"), True),
        "norm_position": "sandwich",
        "activation": "gelu_tanh",
    }
    only = dict.fromkeys(("hidden_activation", "hidden_act"), ("gelu_pytorch_tanh",))
    also_reads = (
        *("sliding_window", "sliding_window_pattern", "layer_types"),
        *("query_pre_attn_scalar", "rope_local_base_freq"),
    )
    names = {"attention_post_norm": "post_attention_layernorm.weight", "mlp_norm": "pre_feedforward_layernorm.weight"}
    scales_windowed_rope = False

    def read(self, hf: Any, model: ModelConfig) -> None:
        read_layer_types(hf, model)
        model.rope = read_rope_by_layer_type(hf)
        model.attention_scale, model.embedding_scale = hf.query_pre_attn_scalar**-0.5, model.hidden**0.5

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return layer_types(model) | {
            "hidden_activation": "gelu_pytorch_tanh",
            "rope_parameters": rope_by_layer_type(model),
            "query_pre_attn_scalar": round(model.head_dim / model.query_factor**2),
        }
