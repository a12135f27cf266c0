"""A model for a longer context, as its family's own config for that context would have it."""

import math
from dataclasses import replace

from hdtrain.config.model import ModelConfig
from hdtrain.families import families
from hdtrain.families.family import Family
from hdtrain.families.rope import implied_attention_factor, latent_mscales, yarn_scale


def extended(model: ModelConfig, context: int, length: int) -> ModelConfig:
    """From `context` tokens to `length`. A model with a rule of scaling keeps it, and any other gets YaRN."""
    rope = model.rope
    if rope.scaling == "yarn" and rope.original_length:
        # Qwen's model cards have users add YaRN and leave max_position_embeddings alone.
        context = max(context, round(rope.factor * rope.original_length))
    if length <= context:
        return model if length <= (model.max_length or 0) else replace(model, max_length=context)

    if rope.scaling == "none" and rope.share < 1:  # its family's config has no other rule
        rope = replace(rope, scaling="linear")
    elif rope.scaling == "none":
        rope = replace(rope, scaling="yarn", original_length=context)
        if not families().get(str(model.family), Family()).scales_windowed_rope:
            rope = replace(rope, windowed_theta=rope.windowed_theta or rope.theta)
    if rope.scaling == "yarn" and rope.original_length:
        factor = length / rope.original_length
    else:
        factor = rope.factor * length / context
    return with_tied_scales(model, replace(model, rope=replace(rope, factor=factor), max_length=length))


def with_tied_scales(before: ModelConfig, after: ModelConfig) -> ModelConfig:
    """`after`, with the scales that followed from YaRN's factor in `before` following its own, unless it sets them."""
    if not before.rope.scaling == after.rope.scaling == "yarn" or before.rope.factor == after.rope.factor:
        return after
    # Checkpoints of release 53c2618 have the scales alone.
    old = before.rope if before.rope.mscale_all_dim else replace(before.rope, **latent_mscales(before))  # type: ignore[arg-type]
    new = replace(old, factor=after.rope.factor)
    is_implied = math.isclose(old.attention_factor or 0, implied_attention_factor(old), rel_tol=1e-4)
    if is_implied and after.rope.attention_factor == old.attention_factor:
        after = replace(after, rope=replace(after.rope, attention_factor=implied_attention_factor(new)))
    scale = before.attention_scale
    if before.latent.kv_rank and old.mscale_all_dim and scale and after.attention_scale == scale:
        growth = yarn_scale(new, old.mscale_all_dim) / yarn_scale(old, old.mscale_all_dim)
        after = replace(after, attention_scale=scale * growth**2)
    return after
