"""Phi-3 and Phi-4, without LongRoPE."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import Family, Joined
from hdtrain.families.windows import read_one_window


class Phi3(Family):
    name = "phi3"
    only = {"resid_pdrop": (0,), "embd_pdrop": (0,), "attention_bias": (False,), "lm_head_bias": (False,)}
    also_reads = ("sliding_window", "original_max_position_embeddings")
    partial_rope = True

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_one_window(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"sliding_window": model.window}

    def joined(self, model: ModelConfig) -> list[Joined]:
        return [
            Joined("self_attn.qkv_proj.weight", ["q", "k", "v"]),
            Joined("mlp.gate_up_proj.weight", ["mlp.gate", "mlp.up"]),
        ]
