"""The parts of a model that `optim.frozen` can name."""

from collections.abc import Collection

from hdtrain.config.model import ModelConfig

EMBEDDINGS = ("embeddings", "tables")  # two names of one part
# By the start of a tensor's name within its layer. Any other is the mixer's.
_IN_A_LAYER = {
    "experts": ("experts.", "down_biases"),
    "router": ("router", "expert_bias"),
    "mlp": ("mlp.", "shared"),
    "norms": ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm", "layer_scalar"),
}


def part_of_layer(key: str) -> str:
    name = key.split(".", 2)[2]
    return next((part for part, starts in _IN_A_LAYER.items() if name.startswith(starts)), "attention")


def parts_of(key: str, model: ModelConfig) -> set[str]:
    if key.startswith("embedding."):
        return {*EMBEDDINGS, "head"} if key == "embedding.0" and model.tied_head else set(EMBEDDINGS)
    if not key.startswith("layers."):
        return {"head"} if key == "head" else {"backbone", "norms"}
    return {"backbone", part_of_layer(key)}


def counter_of(key: str, model: ModelConfig) -> str:
    """Tensors that always freeze together share a count of the steps that they missed."""
    return key if key.startswith("embedding.") else min(parts_of(key, model) - {"backbone"})


def frozen_counters(parts: Collection[str], model: ModelConfig, streams: int) -> list[str]:
    ends = [*(f"embedding.{stream}" for stream in range(streams)), "head"]
    within = [part for part in (*_IN_A_LAYER, "attention") if part in parts or "backbone" in parts]
    return [key for key in ends if not parts_of(key, model).isdisjoint(parts)] + within
