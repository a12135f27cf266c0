"""Continued pretraining with Hidden Decoding, on Megatron-core.

>>> model = hdtrain.load("runs/smol/hd4")
>>> model.generate(["A list comprehension"], max_new_tokens=20)[0].text
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hdtrain.config.kernels import KernelChoice
from hdtrain.errors import UserError

if TYPE_CHECKING:
    from hdtrain.inference.completion import Completion
    from hdtrain.inference.export import export
    from hdtrain.inference.model import Model, load

__all__ = ["Completion", "KernelChoice", "Model", "UserError", "export", "load"]

# These need torch, which takes seconds to import and which `hdtrain --help` does without.
_MODULE_OF = {"Completion": "completion", "Model": "model", "export": "export", "load": "model"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'hdtrain' has no attribute {name!r}")
    return getattr(import_module(f"hdtrain.inference.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
