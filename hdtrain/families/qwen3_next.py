"""Qwen3-Next: Qwen3.5's parts, with DeltaNet's projections grouped by key head."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import Joined
from hdtrain.families.qwen3_5_moe_text import Qwen35Moe
from hdtrain.families.qwen3_5_text import QKV, Qwen35
from hdtrain.families.qwen3_moe import DENSE_LAYER_KEYS, dense_layers, read_dense_layers


class Qwen3Next(Qwen35):
    name, wrapper = "qwen3_next", ""
    keys, always = Qwen35Moe.keys, Qwen35Moe.always
    only = {"use_sliding_window": (False,)}
    also_reads = (*Qwen35.also_reads, *DENSE_LAYER_KEYS)

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_dense_layers(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | dense_layers(model)

    def deltanet_projections(self, model: ModelConfig) -> list[Joined]:
        groups = model.deltanet.key_heads
        return [
            Joined("linear_attn.in_proj_qkvz.weight", [*QKV, "deltanet.output_gate"], groups),
            Joined("linear_attn.in_proj_ba.weight", ["deltanet.beta", "deltanet.dt"], groups),
        ]
