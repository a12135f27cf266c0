"""The parts of a model that `optim.frozen` can name."""

from collections.abc import Collection

from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.model.placement import placement_of

# By the start of a tensor's name within its layer. Any other is the mixer's.
_IN_A_LAYER = {
    "experts": ("experts.", "down_biases"),
    "router": ("router", "expert_bias"),
    "mlp": ("mlp.", "shared"),
    "norms": ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm"),
}


def parts_of(key: str, model: ModelConfig) -> set[str]:
    if key.startswith("embedding."):
        return {"tables", "head"} if key == "embedding.0" and model.tied_head else {"tables"}
    if not key.startswith("layers."):
        return {"head"} if key == "head" else {"backbone", "norms"}
    name = key.split(".", 2)[2]
    return {"backbone", next((part for part, starts in _IN_A_LAYER.items() if name.startswith(starts)), "attention")}


def is_among(tensor: Tensor, parts: Collection[str], model: ModelConfig) -> bool:
    """A local tensor's blocks are all of one part."""
    return not parts_of(placement_of(tensor).blocks[0].key, model).isdisjoint(parts)
