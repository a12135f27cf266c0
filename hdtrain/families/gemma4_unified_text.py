"""Gemma 4 12B, whose text model is the dense Gemma 4's with other defaults."""

from dataclasses import replace
from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.gemma4_text import Gemma4


class Gemma4Unified(Gemma4):
    name, wrapper = "gemma4_unified_text", "gemma4_unified"
    only = {**Gemma4.only, "enable_moe_block": (False,)}

    def model_config(self, hf: Any) -> ModelConfig:
        """From here on it is a Gemma 4, so that a plain export has the text class that servers know."""
        return replace(super().model_config(hf), family=Gemma4.name)
