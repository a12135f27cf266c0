"""SmolLM3: some layers have no RoPE."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require
from hdtrain.families.family import ATTENTION_BIAS, Family
from hdtrain.families.windows import layer_types, read_layer_types


class SmolLM3(Family):
    name = "smollm3"
    keys = ATTENTION_BIAS
    also_reads = (
        *("no_rope_layers", "no_rope_layer_interval"),
        *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    )

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_layer_types(hf, model)
        require(hf.use_sliding_window or not model.window, "layer_types has windows, but use_sliding_window is false.")
        model.rope.layers = [bool(entry) for entry in hf.no_rope_layers]  # in spite of its name, 1 means RoPE

    def write(self, model: ModelConfig) -> dict[str, Any]:
        rotated = [int(model.rope_of(layer) is not None) for layer in range(model.layers)]
        own = {"no_rope_layers": rotated, "use_sliding_window": model.window is not None}
        return super().write(model) | layer_types(model) | own
