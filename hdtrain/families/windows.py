"""The two ways in which families say which layers have a sliding window."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require


def read_one_window(hf: Any, model: ModelConfig) -> None:
    """All layers have it, or none."""
    types, expected = getattr(hf, "layer_types", None), "sliding_attention" if hf.sliding_window else "full_attention"
    require(not types or set(types) == {expected}, f"layer_types is not supported for {hf.model_type}.")
    model.window = hf.sliding_window


def read_layer_types(hf: Any, model: ModelConfig) -> None:
    for kind in hf.layer_types:
        known = kind == "full_attention" or (kind == "sliding_attention" and hf.sliding_window)
        require(known, f"layer_types has {kind!r}, which is unsupported or has no sliding_window.")
    windowed = [kind == "sliding_attention" for kind in hf.layer_types]
    if any(windowed):
        model.window, model.windowed = hf.sliding_window, windowed


def layer_types(model: ModelConfig) -> dict[str, Any]:
    types = ["sliding_attention" if model.window_of(layer) else "full_attention" for layer in range(model.layers)]
    return {"sliding_window": model.window, "layer_types": types}
