"""Ministral 3, whose queries grow with their position."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require
from hdtrain.families.mistral import Mistral
from hdtrain.families.rope import read_rope
from hdtrain.families.windows import read_one_window

_GROWTH, _LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"


class Ministral3(Mistral):
    name, wrapper = "ministral3", "mistral3"

    def read(self, hf: Any, model: ModelConfig) -> None:
        rope = {key: value for key, value in hf.rope_parameters.items() if key != "max_position_embeddings"}
        require(rope.get(_GROWTH) is not None and rope.get(_LENGTH), f"rope_parameters needs {_GROWTH} and {_LENGTH}.")
        model.query_growth, model.query_growth_length = float(rope.pop(_GROWTH)), rope[_LENGTH]
        model.rope = read_rope(rope, hf)
        read_one_window(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        values = super().write(model)
        rope = {_LENGTH: model.query_growth_length, _GROWTH: model.query_growth} | values["rope_parameters"]
        return values | {"rope_parameters": rope}
