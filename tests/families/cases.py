"""For each family: settings away from its defaults, and the shape and size of one published model."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import transformers

from hdtrain.config.model import HDConfig
from hdtrain.families import families
from hdtrain.hf.config import model_config

SHAPE = {
    "vocab_size": 261,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class Case:
    settings: dict
    published: dict
    billions: float  # of parameters, as its makers state it


def published(*sizes, vocab, **others):
    return dict(zip(_SIZES, sizes, strict=True), vocab_size=vocab, **others)


def yarn(**others):
    return {"rope_type": "yarn", "rope_theta": 700.0, "factor": 6.0, "original_max_position_embeddings": 48} | others


def plain(theta, **others):
    return {"rope_type": "default", "rope_theta": theta} | others


BIAS, TIED = {"attention_bias": True}, {"tie_word_embeddings": True}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 20}
GROUPED = {
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "n_shared_experts": 2},
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "first_k_dense_replace": 2},
}
LATENT = GROUPED | {
    **{"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 14, "head_dim": 6},
    **{"qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 12},
}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.15, "logits_scaling": 1.5}
GEMMA_4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
GEMMA_4_12B = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
HYBRID = {
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 6},
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 3,
}

CASES = {
    "llama": Case(BIAS | {"rope_parameters": plain(300.0)}, published(32, 4096, 14336, 32, 8, vocab=128256), 8.03),
    "mistral": Case({"sliding_window": 9}, published(32, 4096, 14336, 32, 8, vocab=32000), 7.24),
    "mixtral": Case({"num_local_experts": 4}, published(32, 4096, 14336, 32, 8, vocab=32000), 46.7),
    "qwen2": Case(TIED | MIXED | {"use_sliding_window": True}, published(28, 3584, 18944, 28, 4, vocab=152064), 7.61),
    "qwen3": Case({"rope_parameters": yarn()}, published(36, 4096, 12288, 32, 8, vocab=151936), 8.2),
    "qwen3_moe": Case(
        QWEN_EXPERTS | {"mlp_only_layers": [1]},
        published(48, 2048, 6144, 32, 4, vocab=151936, head_dim=128),
        30.5,
    ),
    "smollm3": Case(
        {"no_rope_layers": [1, 0, 1, 0], "use_sliding_window": True, "sliding_window": 6},
        published(36, 2048, 11008, 16, 4, vocab=128256),
        3.08,
    ),
    "qwen2_moe": Case(
        SHARED | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5},
        published(24, 2048, 5632, 16, 16, vocab=151936),
        14.3,
    ),
    "glm4_moe": Case(
        GROUPED | BIAS | {"use_qk_norm": True},
        published(46, 4096, 10944, 96, 8, vocab=151552, head_dim=128, attention_bias=True),
        106,
    ),
    "olmoe": Case(
        {"num_experts": 6, "num_experts_per_tok": 3, "head_dim": 12},
        published(16, 2048, 1024, 16, 16, vocab=50304),
        6.9,
    ),
    "olmo2": Case(BIAS | {"num_key_value_heads": 1}, published(32, 4096, 11008, 32, 32, vocab=100352), 7.3),
    "olmo3": Case(
        MIXED | {"rope_parameters": {"full_attention": yarn(attention_factor=1.2), "sliding_attention": plain(700.0)}},
        published(32, 4096, 11008, 32, 32, vocab=100278),
        7.3,
    ),
    "gemma3_text": Case(
        MIXED
        | {"query_pre_attn_scalar": 11}
        | {
            "rope_parameters": {
                "full_attention": plain(9e3, rope_type="linear", factor=8.0),
                "sliding_attention": plain(50.0),
            }
        },
        published(26, 1152, 6912, 4, 1, vocab=262144),
        1.0,
    ),
    "gpt_oss": Case(
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "sliding_window": 5,
            "swiglu_limit": 0.9,
            "swiglu_alpha": 1.3,
        }
        | {"rope_parameters": yarn(truncate=False)},
        published(24, 2880, 2880, 64, 8, vocab=201088, num_local_experts=32),
        20.9,
    ),
    "deepseek_v3": Case(
        LATENT | BIAS | {"rope_parameters": yarn(mscale=1.2, mscale_all_dim=0.7)},
        published(61, 7168, 18432, 128, 128, vocab=129280),
        671,
    ),
    "qwen3_next": Case(
        HYBRID | SHARED | BIAS | {"mlp_only_layers": [2], "norm_topk_prob": False},
        published(48, 2048, 5120, 16, 2, vocab=151936),
        80,
    ),
    "qwen3_5_text": Case(
        HYBRID
        | TIED
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"]}
        | {"rope_parameters": plain(200.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)},
        published(32, 4096, 12288, 16, 4, vocab=248320),
        9,
    ),
    "qwen3_5_moe_text": Case(HYBRID | SHARED, published(40, 2048, 0, 16, 2, vocab=248320), 35),
    "kimi_k2": Case(
        LATENT
        | {"n_group": 1, "topk_group": 1, "rope_parameters": yarn(beta_fast=1.0, mscale=1.0, mscale_all_dim=1.0)},
        published(61, 7168, 18432, 64, 64, vocab=163840, n_routed_experts=384, first_k_dense_replace=1, n_group=1),
        1026,
    ),
    "glm4_moe_lite": Case(
        {key: value for key, value in LATENT.items() if key != "first_k_dense_replace"}
        | {"mlp_layer_types": ["sparse", "dense", "sparse", "sparse"]},
        published(47, 2048, 10240, 20, 20, vocab=154880),
        30,
    ),
    "minimax_m2": Case(
        {"num_local_experts": 6, "num_experts_per_tok": 3, "rotary_dim": 8},
        published(62, 3072, 1536, 48, 8, vocab=200064),
        229,
    ),
    "ministral3": Case(
        {"rope_parameters": yarn(llama_4_scaling_beta=0.4, mscale=1.0, mscale_all_dim=1.0)},
        published(34, 4096, 14336, 32, 8, vocab=131072),
        8.5,
    ),
    "granite": Case(GRANITE | BIAS, published(40, 4096, 12800, 32, 8, vocab=49155, **TIED), 8.17),
    "granitemoehybrid": Case(
        GRANITE
        | {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_d_conv": 3, "head_dim": 12}
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "shared_intermediate_size": 20}
        | {"layer_types": ["mamba", "attention", "attention", "mamba"], "position_embedding_type": "nope"},
        published(40, 4096, 768, 32, 8, vocab=100352, num_local_experts=72, shared_intermediate_size=1536, **TIED)
        | {"mamba_d_state": 128, "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4},
        32.2,
    ),
    "gemma4_text": Case(
        GEMMA_4
        | {"global_head_dim": 32, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0, "sliding_window": 7}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 12}
        | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]},
        published(60, 5376, 21504, 32, 16, vocab=262144, num_global_key_value_heads=4, **GEMMA_4),
        30.7,
    ),
    "phi3": Case(
        {"sliding_window": 8, "partial_rotary_factor": 0.5}, published(40, 5120, 17920, 40, 10, vocab=100352), 14.7
    ),
    "gemma4_unified_text": Case(
        GEMMA_4_12B
        | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "sliding_window": 7}
        | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]},
        published(48, 3840, 15360, 16, 8, vocab=262144, **GEMMA_4_12B),
        11.95,
    ),
}
# Between them, these have the kinds of part that a Llama lacks.
NEW_PARTS = ("olmo3", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid", "gemma4_text")


def hf_config(family, **changes):
    return transformers.AutoConfig.for_model(
        families()[family].transformers_type, **deepcopy(SHAPE | CASES[family].settings | changes)
    )


@cache
def model_and_method(family):
    """Every layer kind that the family allows, and a mirror where it has one."""
    model = model_config(hf_config(family).to_dict() | {"model_type": family}, family)
    hybrid = any(map(model.recurrent_mixer, range(model.layers)))
    model.mirror_layers = 0 if hybrid else 2
    return model, HDConfig(layout="local-full" if hybrid else ["intra", "local", "intra", "full"], window=3)
