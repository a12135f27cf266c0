"""The name and shape of every tensor of a model: the same in every layout, and the keys of a checkpoint."""

import re
from collections.abc import Collection

from hdtrain.config.model import ModelConfig
from hdtrain.spec.layer import LayerParts, layer_parts
from hdtrain.spec.part import Specs, TensorSpec, norm

Shapes = dict[str, tuple[int, ...]]

EVERY_TENSOR = "*"  # among the patterns of a model's float32 tensors: it was published with no others


def tensor_specs(model: ModelConfig, streams: int) -> Specs:
    table = TensorSpec((model.vocab, model.hidden), split=0)
    specs = {f"embedding.{stream}": table for stream in range(streams)}
    for layer, parts in enumerate(layer_parts(model)):
        specs |= {f"layers.{layer}.{name}": spec for name, spec in _with_experts(parts).items()}
    specs["final_norm"] = norm(model, model.hidden)
    if not model.tied_head:
        specs["head"] = table
    return specs


def _with_experts(parts: LayerParts) -> Specs:
    experts, of_each = range(parts.feed_forward.experts), parts.feed_forward.expert_tensors
    return parts.tensors | {f"experts.{at}.{name}": spec for at in experts for name, spec in of_each.items()}


def tensor_shapes(model: ModelConfig, streams: int) -> Shapes:
    return {key: spec.shape for key, spec in tensor_specs(model, streams).items()}


def pattern_of(key: str) -> str:
    """The same for a tensor of every layer, expert or stream, such as layers.*.deltanet.A_log."""
    return re.sub(r"\d+", "*", key)


def is_among_patterns(key: str, patterns: Collection[str]) -> bool:
    return EVERY_TENSOR in patterns or pattern_of(key) in patterns


def is_trained(key: str) -> bool:
    """The expert bias follows the load, and a layer's scalar stays as it was published."""
    return not key.endswith(("expert_bias", "layer_scalar"))


def parameter_count(model: ModelConfig, streams: int) -> int:
    return sum(spec.held(1) for spec in tensor_specs(model, streams).values())


def has_token_rows(key: str) -> bool:
    return key == "head" or key.startswith("embedding.")


def head_key(model: ModelConfig) -> str:
    return "embedding.0" if model.tied_head else "head"
