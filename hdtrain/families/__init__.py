"""Hugging Face model families. Each module here holds one `Family`, and is found by being here."""

import pkgutil
from functools import cache
from importlib import import_module

from hdtrain.families.family import Family


@cache
def families() -> dict[str, Family]:
    """By their model types."""
    found: dict[str, Family] = {}
    for entry in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{entry.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Family) and value.name == entry.name:
                found[entry.name] = value()
    return found
