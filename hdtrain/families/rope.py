"""Transformers' `rope_parameters`, in both directions."""

import math
from dataclasses import replace
from typing import Any

from hdtrain.config.model import ModelConfig, RopeConfig
from hdtrain.errors import require

MSCALES = ("mscale", "mscale_all_dim")
_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor", *MSCALES),
}
# Text has one position on all three axes of multimodal RoPE, which is then the plain one.
_OF_ANY_KIND = ("original_max_position_embeddings", "mrope_section", "mrope_interleaved")


def read_rope(parameters: dict[str, Any], hf: Any, head_dim: int | None = None) -> RopeConfig:
    """Give `head_dim` where a part of each head may be left unrotated."""
    given = {name: value for name, value in parameters.items() if value is not None and name != "type"}
    kind, share = given.pop("rope_type", "default"), given.pop("partial_rotary_factor", 1)
    require(kind in _SETTINGS, f"the RoPE scaling {kind!r} is not supported. These are: linear, llama3, yarn.")
    require(share == 1 or head_dim, f"partial_rotary_factor={share} is not supported.")
    rope = RopeConfig(float(given.pop("rope_theta")), int(head_dim * share) if head_dim and share != 1 else None)
    for name, value in given.items():
        require(name in (*_SETTINGS[kind], *_OF_ANY_KIND), f"the RoPE setting {name}={value} is not supported.")
    if kind == "default":
        return rope

    original = given.get("original_max_position_embeddings", hf.max_position_embeddings)
    rope.scaling, rope.original_length, rope.truncate = kind, original, given.get("truncate", True)
    rope.factor = float(given.get("factor", hf.max_position_embeddings / original))
    for name in ("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor", *MSCALES):
        if given.get(name):
            setattr(rope, name, float(given[name]))
    if rope.attention_factor is None and rope.mscale and rope.mscale_all_dim:
        rope.attention_factor = implied_attention_factor(rope)
    return rope


def yarn_scale(rope: RopeConfig, mscale: float) -> float:
    return 1 + 0.1 * math.log(max(rope.factor, 1)) * mscale


def implied_attention_factor(rope: RopeConfig) -> float:
    """What Transformers takes where a config states none."""
    if rope.mscale and rope.mscale_all_dim:
        return yarn_scale(rope, rope.mscale) / yarn_scale(rope, rope.mscale_all_dim)
    return yarn_scale(rope, 1)


def latent_mscales(model: ModelConfig) -> dict[str, float]:
    """The two that give latent attention's scale on the scores, and YaRN's on cos and sin. Empty if there are none."""
    rope = model.rope
    if not (model.latent.kv_rank and model.attention_scale and rope.factor > 1):
        return {}
    unit, on_scores = yarn_scale(rope, 1) - 1, model.query_factor**0.5
    scales = {"mscale_all_dim": on_scores, "mscale": on_scores * (rope.attention_factor or 1 + unit)}
    return {name: round((scale - 1) / unit, 12) for name, scale in scales.items()}


def rope_parameters(rope: RopeConfig) -> dict[str, Any]:
    if rope.scaling == "none":
        return {"rope_type": "default", "rope_theta": rope.theta}
    values = {"rope_type": rope.scaling, "rope_theta": rope.theta, "factor": rope.factor}
    if rope.scaling != "linear":
        values["original_max_position_embeddings"] = rope.original_length
        values |= {name: getattr(rope, name) for name in _SETTINGS[rope.scaling] if getattr(rope, name) is not None}
    return values


def read_rope_by_layer_type(hf: Any) -> RopeConfig:
    rope, windowed = (read_rope(hf.rope_parameters[kind], hf) for kind in ("full_attention", "sliding_attention"))
    if windowed != rope:
        require(windowed.scaling == "none", "RoPE scaling that differs in sliding_attention layers is not supported.")
        rope.windowed_theta = windowed.theta
    return rope


def rope_by_layer_type(model: ModelConfig) -> dict[str, Any]:
    rope = model.rope
    windowed = RopeConfig(rope.windowed_theta) if rope.windowed_theta else rope
    return {"full_attention": rope_parameters(rope), "sliding_attention": rope_parameters(windowed)}


def read_proportional(hf: Any) -> RopeConfig:
    """By layer type, where those without a window may turn only a share of their pairs, and be stretched evenly."""
    full, windowed = dict(hf.rope_parameters["full_attention"]), read_rope(hf.rope_parameters["sliding_attention"], hf)
    require(windowed.scaling == "none", "RoPE scaling in sliding_attention layers is not supported.")
    share = 1.0
    if full.get("rope_type") == "proportional":
        share, factor = float(full.pop("partial_rotary_factor", 1)), full.pop("factor", 1)
        full |= {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return replace(read_rope(full, hf), windowed_theta=windowed.theta, share=share)


def proportional_by_layer_type(model: ModelConfig) -> dict[str, Any]:
    by_type = rope_by_layer_type(model)
    if model.rope.scaling in ("none", "linear"):
        by_type["full_attention"] |= {"rope_type": "proportional", "partial_rotary_factor": model.rope.share}
    return by_type
