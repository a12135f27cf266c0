"""Continued pretraining with Hidden Decoding, on Megatron-core.

>>> result = hdtrain.train(["+stage=hd4", "init.checkpoint=HuggingFaceTB/SmolLM2-135M", "data.train=corpus/"])
>>> model = hdtrain.load(result.checkpoint)
>>> model.generate(["A list comprehension"], max_new_tokens=20)[0].text
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hdtrain import work_queues
from hdtrain.config.kernels import KernelChoice
from hdtrain.errors import UserError

if TYPE_CHECKING:
    from hdtrain.data.loader.custom import DataContext, DataSource
    from hdtrain.data.sample import NO_TARGET, Sample, pack
    from hdtrain.exporting.command import export
    from hdtrain.inference.completion import Completion
    from hdtrain.inference.model import Model, load
    from hdtrain.objectives import DPO, Distill
    from hdtrain.objectives.base import Objective, PackedBatch
    from hdtrain.optim.optimizer import UpdateRule
    from hdtrain.run.api import train
    from hdtrain.run.runner import TrainResult
    from hdtrain.training.callbacks import Callback

__version__ = "0.3.0"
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
    "data.loader.custom": ("DataContext", "DataSource"),
    "data.sample": ("NO_TARGET", "Sample", "pack"),
    "optim.optimizer": ("UpdateRule",),
    "inference.completion": ("Completion",),
    "exporting.command": ("export",),
    "inference.model": ("Model", "load"),
    "objectives.base": ("Objective", "PackedBatch"),
    "objectives": ("DPO", "Distill"),
    "run.api": ("train",),
    "training.callbacks": ("Callback",),
    "run.runner": ("TrainResult",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            work_queues.choose(tensor_parallel=True)  # the import starts CUDA, before any layout is known
            with import_module("hdtrain.torch_state").plain_torch():  # libraries make tensors as they are imported
                return getattr(import_module(f"hdtrain.{module}"), name)
    raise AttributeError(f"module 'hdtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
