"""Whether a key takes one value, a list or further keys. OmegaConf lets some mistakes of that kind through."""

from dataclasses import is_dataclass
from typing import Any, get_origin

from hdtrain.config.fields import declarations
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.errors import require

_SOURCES = ("data.train", "data.valid")  # they have their own reader
_TYPES = {key: declared.kind for key, declared in declarations(Config).items()}


def holds_keys(key: str) -> bool:
    return is_dataclass(kind := _TYPES.get(key)) or get_origin(kind) is dict


def check_shape(key: str, value: Any) -> None:
    if key not in _TYPES or key in _SOURCES or (isinstance(value, str) and "${" in value):
        return
    shown = redacted(value, key)
    given = "a mapping" if isinstance(value, dict) else f"the list {shown}" if isinstance(value, list) else repr(shown)
    if holds_keys(key):
        example = next((each for each in _TYPES if each.startswith(f"{key}.")), f"{key}.NAME")
        require(isinstance(value, dict), f"{key} holds keys, such as {example}, but is given {given}.")
        for name, item in value.items():
            check_shape(f"{key}.{name}", item)
    elif get_origin(_TYPES[key]) is list or (_TYPES[key] is Any and isinstance(value, list)):
        is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
        require(is_flat, f"{key} takes a list of single values, written as [a,b], but is given {given}.")
    else:
        require(not isinstance(value, list | dict), f"{key} takes one value, but is given {given}.")
