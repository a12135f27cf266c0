"""Granite 3: a Llama with four multipliers."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require
from hdtrain.families.family import ATTENTION_BIAS, Family


class Granite(Family):
    name = "granite"
    keys = {**ATTENTION_BIAS, "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
    also_reads: tuple[str, ...] = ("attention_multiplier", "logits_scaling")

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        require(hf.logits_scaling > 0, f"logits_scaling is {hf.logits_scaling}, but must be above 0.")
        model.attention_scale, model.logit_scale = float(hf.attention_multiplier), 1 / hf.logits_scaling
        model.embedding_scale, model.residual_scale = float(model.embedding_scale), float(model.residual_scale)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "attention_multiplier": model.attention_scale or model.head_dim**-0.5,
            "logits_scaling": round(1 / model.logit_scale, 12),
        }
