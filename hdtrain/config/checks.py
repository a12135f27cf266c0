"""Checks on values that their types do not express."""

import math
import re
from typing import Any

from hdtrain.config.fields import settings
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config
from hdtrain.errors import require


def check_config(config: Config) -> None:
    require(config.stage.name, "Say which stage to reach, such as +stage=hd4.")
    require(
        re.fullmatch(r"\w[\w-]*", config.stage.name),
        f"stage.name is {config.stage.name!r}; it names a folder, so use letters, digits, - and _.",
    )
    require(config.run.dir, "run.dir is empty. Name the folder that will hold the run.")
    _check_values(config)
    require(config.data.seq_len > 1, "data.seq_len is 1, but a sequence needs at least 2 tokens.")
    check_model(config.model)


def _check_values(section: Any, prefix: str = "") -> None:
    for key, value, rule in settings(section, prefix):
        if rule.choices:
            require(value in rule.choices, f"{key} is {value!r}. Choose from: {', '.join(rule.choices)}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            require(math.isfinite(value), f"{key} is {value}, but must be finite.")
            require(value >= 0, f"{key} is {value}, but cannot be negative.")
            require(value > 0 or rule.may_be_zero, f"{key} is {value}, but must be above 0.")
            require(value <= 1 or not rule.at_most_one, f"{key} is {value}, but is a fraction: at most 1.")
            require(value < 1 or not rule.below_one, f"{key} is {value}, but must be below 1.")


def check_model(model: ModelConfig) -> None:
    _check_values(model, "model.")
    require(
        model.heads % model.kv_heads == 0,
        f"model.heads ({model.heads}) must be a multiple of model.kv_heads ({model.kv_heads}).",
    )
    require(
        model.rotary_dims % 2 == 0 and model.rotary_dims <= model.head_dim,
        f"RoPE would rotate {model.rotary_dims} dimensions. Set model.rope.dims to an even number "
        f"up to model.head_dim ({model.head_dim}).",
    )
    require(
        model.rope.scaling not in ("llama3", "yarn") or model.rope.original_length,
        f"model.rope.scaling={model.rope.scaling} needs model.rope.original_length.",
    )
    require(
        2 * model.mirror_layers <= model.layers,
        f"model.mirror_layers is {model.mirror_layers}, but a model of {model.layers} layers "
        f"can mirror at most {model.layers // 2}.",
    )
    require(model.windowed, "model.windowed is empty. Give a pattern such as [true] or [false,true].")
    moe = model.moe
    if moe.experts:
        require(moe.top_k <= moe.experts, f"model.moe.top_k ({moe.top_k}) exceeds model.moe.experts ({moe.experts}).")
        require(moe.hidden, "model.moe.hidden is 0. Set the width of an expert.")
    require(
        all(0 <= layer < model.layers for layer in moe.dense_layers),
        f"model.moe.dense_layers is {moe.dense_layers}, but the layers are 0 to {model.layers - 1}.",
    )
    require(
        model.ffn_hidden or all(map(model.is_moe, range(model.layers))),
        "model.ffn_hidden is 0, but the model has dense layers. Set their width.",
    )
