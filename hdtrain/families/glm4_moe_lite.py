"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    name = "glm4_moe_lite"
    also_reads = (*DeepseekV3.also_reads, "mlp_layer_types")

    def dense_layers(self, hf: Any) -> list[int]:
        return [layer for layer, kind in enumerate(hf.mlp_layer_types) if kind != "sparse"]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        kinds = ["sparse" if model.is_moe(layer) else "dense" for layer in range(model.layers)]
        return super().write(model) | {"mlp_layer_types": kinds}
