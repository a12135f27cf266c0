"""The released home of `backbone.tensors`."""

from hdtrain.backbone.attention import GroupedQueryAttention
from hdtrain.backbone.tensors import Shapes, is_trained, layer_shapes, parameter_count, tensor_shapes
from hdtrain.config.model import ModelConfig

__all__ = ["Shapes", "is_trained", "layer_shapes", "parameter_count", "projection_widths", "tensor_shapes"]


def projection_widths(model: ModelConfig) -> dict[str, int]:
    """What grouped-query attention projects from its normalised input."""
    specs = GroupedQueryAttention(model).tensors
    return {name: specs[name].shape[0] for name in ("q", "k", "v", "output_gate") if name in specs}
