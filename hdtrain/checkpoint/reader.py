"""Slices of tensors out of a distributed checkpoint: in any process, with no collective, running none of its code."""

import io
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hdtrain.checkpoint.index import INDEX, Chunk, Index
from hdtrain.checkpoint.manifest import Manifest
from hdtrain.checkpoint.migrations import MegatronIndex
from hdtrain.distributed.placement import SliceIndex
from hdtrain.errors import UserError, require
from hdtrain.spec.lora import A, B
from hdtrain.spec.tensors import is_among_patterns


def state_prefix(name: str) -> str:
    return f"optimizer.{name}."


# Key prefixes. Master weights are stored only for weights that an optimizer owns, and that are not float32.
WEIGHTS = "model."
MASTER, EXP_AVG, EXP_AVG_SQ = map(state_prefix, ("master", "exp_avg", "exp_avg_sq"))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)

    @cached_property
    def _index(self) -> Index | MegatronIndex:
        return Index(self.folder) if INDEX in self.manifest.files else MegatronIndex(self.folder)

    def section(self, prefix: str, *, merged: bool = True) -> "Section":
        return Section(self, prefix, merged and prefix in (WEIGHTS, MASTER))

    def has(self, key: str) -> bool:
        return bool(self._index.chunks(key))

    def read(self, key: str, index: SliceIndex) -> Tensor:
        chunks = self._index.chunks(key)
        require(chunks, f"{self.folder} has no tensor {key}.")
        values = torch.empty([part.stop - part.start for part in index], dtype=getattr(torch, chunks[0].dtype))
        filled = 0
        for chunk in chunks:
            low = [max(part.start, offset) for part, offset in zip(index, chunk.offsets, strict=True)]
            high = [min(part.stop, at + size) for part, at, size in zip(index, chunk.offsets, chunk.sizes, strict=True)]
            if all(start < stop for start, stop in zip(low, high, strict=True)):
                overlap = self._values(chunk)[_relative(low, high, chunk.offsets)]
                values[_relative(low, high, [part.start for part in index])] = overlap
                filled += overlap.numel()
        require(filled == values.numel(), f"{self.folder} lacks a part of the tensor {key}.")
        return values

    def _values(self, chunk: Chunk) -> Tensor:
        with open(self.folder / Path(chunk.file).name, "rb") as file:
            file.seek(chunk.start)
            try:
                return torch.load(io.BytesIO(file.read(chunk.length)), map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError) as error:
                raise UserError(f"{file.name} holds something other than a tensor under {chunk.key}.") from error


def _relative(low: list[int], high: list[int], origin: Any) -> SliceIndex:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(low, high, origin, strict=True))


@dataclass(frozen=True)
class Section:
    """The weights, or one kind of optimizer state, under the model's own tensor names.

    Weights that were published in float32 come from their master copies.
    """

    checkpoint: Checkpoint
    prefix: str
    merged: bool  # LoRA's adapters are added to their weights

    def read(self, key: str, index: SliceIndex) -> Tensor:
        values, lora = self._stored(self.prefix, key, index), self.checkpoint.manifest.config.lora
        if not (self.merged and lora.rank and self.checkpoint.has(WEIGHTS + key + A)):
            return values
        (rows, columns), ranks = index, slice(0, lora.rank)
        b, a = self._stored(MASTER, key + B, (rows, ranks)), self._stored(MASTER, key + A, (ranks, columns))
        # In float64, so that the result does not depend on how the matrix is sliced.
        return torch.addmm(values.double(), b.double(), a.double(), alpha=lora.scale).float()

    def _stored(self, prefix: str, key: str, index: SliceIndex) -> Tensor:
        manifest = self.checkpoint.manifest
        if prefix == MASTER or (prefix == WEIGHTS and is_among_patterns(key, manifest.float32)):
            prefix = MASTER if manifest.precision != "fp32" and self.checkpoint.has(MASTER + key) else WEIGHTS
        return self.checkpoint.read(prefix + key, index)
