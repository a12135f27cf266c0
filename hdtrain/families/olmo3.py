"""Olmo 3: OLMo 2 with sliding windows, whose layers have no RoPE scaling."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.olmo2 import Olmo2
from hdtrain.families.rope import read_rope_by_layer_type, rope_by_layer_type
from hdtrain.families.windows import layer_types, read_layer_types


class Olmo3(Olmo2):
    name = "olmo3"
    also_reads = ("sliding_window", "layer_types", "rope_local_base_freq")  # our exports have the last
    scales_windowed_rope = False

    def read(self, hf: Any, model: ModelConfig) -> None:
        read_layer_types(hf, model)
        model.rope = read_rope_by_layer_type(hf)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return {"hidden_act": "silu", "rope_parameters": rope_by_layer_type(model)} | layer_types(model)
