"""Qwen2 and Qwen2.5."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import Family
from hdtrain.families.windows import layer_types, read_layer_types


class Qwen2(Family):
    name = "qwen2"
    always = {"qkv_bias": True}
    only = {"use_mrope": (False,)}
    also_reads: tuple[str, ...] = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_layer_types(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        first = next((layer for layer in range(model.layers) if model.window_of(layer)), model.layers)
        switches = {"use_sliding_window": model.window is not None, "max_window_layers": first}
        return super().write(model) | layer_types(model) | switches
