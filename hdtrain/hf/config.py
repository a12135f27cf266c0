"""A Hugging Face config.json as a model of ours. What cannot be represented exactly is refused by name."""

import json
import math
from pathlib import Path
from typing import Any

from hdtrain.config.model import ModelConfig, MoEConfig, RopeConfig
from hdtrain.errors import UserError, require

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
# Settings that we support at these values only.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False, None),
    "attention_dropout": (0, None),
    "router_jitter_noise": (0, None),
    "quantization_config": (None,),
    "partial_rotary_factor": (1, None),  # Transformers rotates whole heads in these families
    "is_causal": (True, None),
}
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    require(isinstance(values, dict), f"{path} does not hold a JSON object.")
    return values


def model_config(values: dict[str, Any], where: str) -> ModelConfig:
    """`values` is the content of the config.json that messages call `where`."""
    family = values.get("model_type")
    require(
        family in FAMILIES, f"{where}: the model type {family!r} is not supported. These are: {', '.join(FAMILIES)}."
    )
    for name, allowed in _FIXED.items():
        require(values.get(name, allowed[0]) in allowed, f"{where}: {name}={values.get(name)!r} is not supported.")

    from transformers import CONFIG_MAPPING

    try:
        # The family's own class fills in its defaults and reads the older spellings.
        hf = CONFIG_MAPPING[family].from_dict(dict(values))
    except Exception as error:  # its validators raise types of their own
        raise UserError(f"{where}: {' '.join(str(error).split())}") from error
    has_attention_bias = family in ("llama", "qwen3", "qwen3_moe") and hf.attention_bias
    window, windowed = _windows(hf, where)
    return ModelConfig(
        family=family,
        layers=hf.num_hidden_layers,
        hidden=hf.hidden_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads or hf.num_attention_heads,
        head_dim=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        ffn_hidden=hf.intermediate_size,
        vocab=hf.vocab_size,
        max_length=hf.max_position_embeddings,
        norm_eps=hf.rms_norm_eps,
        q_norm=family in ("qwen3", "qwen3_moe"),
        k_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=family == "qwen2" or has_attention_bias,
        output_bias=has_attention_bias,
        tied_head=hf.tie_word_embeddings,
        window=window,
        windowed=windowed,
        rope=_rope(hf, where),
        moe=_moe(hf),
    )


def _windows(hf: Any, where: str) -> tuple[int | None, list[bool]]:
    if hf.model_type == "llama":
        return None, [True]
    types = getattr(hf, "layer_types", None)
    if hf.model_type not in ("qwen2", "qwen3"):
        expected = {"sliding_attention" if hf.sliding_window else "full_attention"}
        require(not types or set(types) == expected, f"{where}: layer_types is not supported for {hf.model_type}.")
        return hf.sliding_window, [True]
    for kind in types or ():
        known = kind == "full_attention" or (kind == "sliding_attention" and hf.sliding_window)
        require(known, f"{where}: layer_types has {kind!r}, which is unsupported or has no sliding_window.")
    windowed = [kind == "sliding_attention" for kind in types or ()]
    return (hf.sliding_window, windowed) if any(windowed) else (None, [True])


def _rope(hf: Any, where: str) -> RopeConfig:
    given = {name: value for name, value in hf.rope_parameters.items() if value is not None and name != "type"}
    kind, theta = given.pop("rope_type", "default"), given.pop("rope_theta")
    require(
        kind in _ROPE_SETTINGS,
        f"{where}: the RoPE scaling {kind!r} is not supported. These are: linear, llama3, yarn.",
    )
    for name, value in given.items():
        harmless = name == "original_max_position_embeddings" or (name, value) == ("partial_rotary_factor", 1)
        require(name in _ROPE_SETTINGS[kind] or harmless, f"{where}: the RoPE setting {name}={value} is not supported.")
    if kind == "default":
        return RopeConfig(theta=float(theta))

    original = given.get("original_max_position_embeddings", hf.max_position_embeddings)
    factor = float(given.get("factor", hf.max_position_embeddings / original))
    rope = RopeConfig(theta=float(theta), scaling=kind, factor=factor, original_length=original)
    for name in ("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor"):
        if given.get(name):
            setattr(rope, name, float(given[name]))
    rope.truncate = given.get("truncate", True)
    if rope.attention_factor is None and given.get("mscale") and given.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1))
        rope.attention_factor = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    return rope


def _moe(hf: Any) -> MoEConfig:
    if hf.model_type not in ("mixtral", "qwen3_moe"):
        return MoEConfig()
    moe = MoEConfig(top_k=hf.num_experts_per_tok, balance_loss=hf.router_aux_loss_coef)
    if hf.model_type == "mixtral":
        moe.experts, moe.hidden = hf.num_local_experts, hf.intermediate_size
    else:
        moe.experts, moe.hidden, moe.renormalize = hf.num_experts, hf.moe_intermediate_size, hf.norm_topk_prob
        layers = range(hf.num_hidden_layers)
        moe.dense_layers = [at for at in layers if at in hf.mlp_only_layers or (at + 1) % hf.decoder_sparse_step]
    return moe
