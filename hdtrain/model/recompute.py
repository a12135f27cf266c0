"""Frees the memory of tensors that autograd has saved, and fills it again before the backward pass reads it.

The graph stays as it is, so no gradient changes. Saved-tensor hooks would not do: they hand Megatron's and Transformer
Engine's linears an alias of their weight, without the attributes by which DDP accumulates its gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from hdtrain.spec.recompute import Recompute


class _Recipe(NamedTuple):
    storage: UntypedStorage
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]


class Recipes:
    """Those of one pass through a layer, in the order of that pass."""

    def __init__(self, level: Recompute) -> None:
        self.level, self.recipes = level, list[_Recipe]()

    def free(self, outputs: Sequence[Tensor]) -> None:
        """Until the gradient of one of the layer's `outputs` arrives. Those keep their memory."""
        self.recipes = [recipe for recipe in self.recipes if not _is_among(recipe.storage, outputs)]
        for recipe in self.recipes:
            recipe.storage.resize_(0)
        for output in outputs:
            output.register_hook(self._refill)

    @torch.no_grad()
    def _refill(self, unused: Tensor) -> None:
        while self.recipes:
            storage, function, arguments = self.recipes.pop(0)
            values = function(*arguments).untyped_storage()
            storage.resize_(values.nbytes()).copy_(values)
            del values


_recording: ContextVar[Recipes | None] = ContextVar("recording", default=None)


@contextmanager
def recording(level: Recompute) -> Iterator[Recipes]:
    token = _recording.set(recipes := Recipes(level))
    try:
        yield recipes
    finally:
        _recording.reset(token)


def recomputable(level: Recompute, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, which a layer at `level` or above does not keep. Nothing may change either in place."""
    return with_recipe(level, function(*arguments), function, *arguments)


def with_recipe(level: Recompute, result: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The same for a `result` that was made otherwise. `function` must give its very bits, in the same layout."""
    recipes = _recording.get()
    if recipes and recipes.level >= level and not _is_among(result.untyped_storage(), arguments):
        recipes.recipes.append(_Recipe(result.untyped_storage(), function, arguments))
    return result


def _is_among(storage: UntypedStorage, values: Sequence[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.untyped_storage() is storage for value in values)
