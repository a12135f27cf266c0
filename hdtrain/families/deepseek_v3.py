"""DeepSeek-V3 and R1, and their copies, such as Moonlight."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import ATTENTION_BIAS
from hdtrain.families.glm4_moe import Glm4Moe
from hdtrain.families.rope import latent_mscales, yarn_scale


class DeepseekV3(Glm4Moe):
    name = "deepseek_v3"
    keys = {
        **Glm4Moe.expert_keys,
        **ATTENTION_BIAS,
        "latent.kv_rank": "kv_lora_rank",
        "latent.q_rank": "q_lora_rank",
        "latent.value_dim": "v_head_dim",
        "latent.interleaved_rope": "rope_interleave",
    }
    also_reads = (*Glm4Moe.also_reads, "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim")
    partial_rope = False

    def names_of(self, model: ModelConfig) -> dict[str, str]:
        return super().names_of(model) | {
            "q": "self_attn.q_b_proj.weight" if model.latent.q_rank else "self_attn.q_proj.weight",
            "q_down": "self_attn.q_a_proj.weight",
            "q_down_bias": "self_attn.q_a_proj.bias",
            "q_down_norm": "self_attn.q_a_layernorm.weight",
            "kv_down": "self_attn.kv_a_proj_with_mqa.weight",
            "kv_down_bias": "self_attn.kv_a_proj_with_mqa.bias",
            "kv_down_norm": "self_attn.kv_a_layernorm.weight",
            "kv_up": "self_attn.kv_b_proj.weight",
        }

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        model.head_dim, model.rope.dims = hf.qk_nope_head_dim + hf.qk_rope_head_dim, hf.qk_rope_head_dim
        if mscale := hf.rope_parameters.get("mscale_all_dim"):
            model.attention_scale = yarn_scale(model.rope, mscale) ** 2 * model.head_dim**-0.5

    def write(self, model: ModelConfig) -> dict[str, Any]:
        values = super().write(model)
        values["rope_parameters"] |= latent_mscales(model)  # servers work out both of YaRN's scales from these
        return values | {
            "q_lora_rank": model.latent.q_rank or None,
            "qk_nope_head_dim": model.head_dim - model.rotary_dims,
            "qk_rope_head_dim": model.rotary_dims,
            "head_dim": model.rotary_dims,  # to Transformers, what RoPE rotates
        }
