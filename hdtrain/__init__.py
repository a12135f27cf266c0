"""Continued pretraining with Hidden Decoding, on Megatron-core.

>>> result = hdtrain.train(["+stage=hd4", "init.checkpoint=HuggingFaceTB/SmolLM2-135M", "data.train=corpus/"])
>>> model = hdtrain.load(result.checkpoint)
>>> model.generate(["A list comprehension"], max_new_tokens=20)[0].text
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hdtrain.config.kernels import KernelChoice
from hdtrain.errors import UserError

if TYPE_CHECKING:
    from hdtrain.data.custom import DataContext, DataSource
    from hdtrain.data.sample import NO_TARGET, Sample, pack
    from hdtrain.engine.optimizer import UpdateRule
    from hdtrain.inference.completion import Completion
    from hdtrain.inference.export import export
    from hdtrain.inference.model import Model, load
    from hdtrain.model.objective import Objective, PackedBatch
    from hdtrain.objectives import DPO, Distill
    from hdtrain.training.api import train
    from hdtrain.training.callbacks import Callback
    from hdtrain.training.run import TrainResult

__all__ = [
    "DPO",
    "NO_TARGET",
    "Callback",
    "Completion",
    "DataContext",
    "DataSource",
    "Distill",
    "KernelChoice",
    "Model",
    "Objective",
    "PackedBatch",
    "Sample",
    "TrainResult",
    "UpdateRule",
    "UserError",
    "export",
    "load",
    "pack",
    "train",
]

# These need torch, which takes seconds to import and which `hdtrain --help` does without.
_NAMES_IN = {
    "data.custom": ("DataContext", "DataSource"),
    "data.sample": ("NO_TARGET", "Sample", "pack"),
    "engine.optimizer": ("UpdateRule",),
    "inference.completion": ("Completion",),
    "inference.export": ("export",),
    "inference.model": ("Model", "load"),
    "model.objective": ("Objective", "PackedBatch"),
    "objectives": ("DPO", "Distill"),
    "training.api": ("train",),
    "training.callbacks": ("Callback",),
    "training.run": ("TrainResult",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(import_module(f"hdtrain.{module}"), name)
    raise AttributeError(f"module 'hdtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
