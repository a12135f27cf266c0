"""Mistral 7B and its successors."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import Family
from hdtrain.families.windows import read_one_window


class Mistral(Family):
    name = "mistral"
    also_reads = ("sliding_window", "layer_types")

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_one_window(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"sliding_window": model.window}
