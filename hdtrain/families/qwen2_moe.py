"""Qwen1.5-MoE and Qwen2-MoE: a shared expert with a gate."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.qwen2 import Qwen2
from hdtrain.families.qwen3_moe import DENSE_LAYER_KEYS, EXPERT_KEYS, dense_layers, read_dense_layers


class Qwen2Moe(Qwen2):
    name = "qwen2_moe"
    keys = EXPERT_KEYS | {"qkv_bias": "qkv_bias", "moe.shared_hidden": "shared_expert_intermediate_size"}
    always = {"moe.shared_gate": True}
    also_reads = (*Qwen2.also_reads, *DENSE_LAYER_KEYS)

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_dense_layers(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | dense_layers(model)
