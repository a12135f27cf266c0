"""Blocks of tensors out of a distributed checkpoint: in any process, with no collective, running none of its code."""

import io
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from hdtrain.checkpoint.manifest import Manifest
from hdtrain.errors import UserError, require
from hdtrain.model.placement import Box

# Key prefixes. Master weights are stored only where the model's are not float32.
WEIGHTS, MASTER, EXP_AVG, EXP_AVG_SQ = "model.", "optimizer.master.", "optimizer.exp_avg.", "optimizer.exp_avg_sq."

_INDEX_CLASSES = {
    "torch": {"Size", "float32", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "pathlib": {"PosixPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    """torch reads a checkpoint's index with plain pickle, which runs whatever the file says."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "pathlib._local":  # where Python 3.13, and no other, defines its paths
            module = "pathlib"
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)

    @cached_property
    def _index(self) -> Any:
        try:
            with open(self.folder / ".metadata", "rb") as file:
                return _IndexUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError, OSError) as error:
            raise UserError(f"Cannot read {self.folder / '.metadata'}: {error}.") from error

    def section(self, prefix: str) -> "Section":
        return Section(self, WEIGHTS if prefix == MASTER and self.manifest.precision == "fp32" else prefix)

    def read(self, key: str, box: Box) -> Tensor:
        require(key in self._index.state_dict_metadata, f"{self.folder} has no tensor {key}.")
        stored = self._index.state_dict_metadata[key]
        block = torch.empty([part.stop - part.start for part in box], dtype=stored.properties.dtype)
        filled = 0
        for chunk in stored.chunks:
            low = [max(part.start, offset) for part, offset in zip(box, chunk.offsets, strict=True)]
            high = [min(part.stop, at + size) for part, at, size in zip(box, chunk.offsets, chunk.sizes, strict=True)]
            if all(start < stop for start, stop in zip(low, high, strict=True)):
                overlap = self._chunk(key, chunk.offsets)[_relative(low, high, chunk.offsets)]
                block[_relative(low, high, [part.start for part in box])] = overlap
                filled += overlap.numel()
        require(filled == block.numel(), f"{self.folder} lacks a part of the tensor {key}.")
        return block

    def _chunk(self, key: str, offsets: torch.Size) -> Tensor:
        where = self._index.storage_data[MetadataIndex(key, offsets)]
        with open(self.folder / Path(where.relative_path).name, "rb") as file:
            file.seek(where.offset)
            try:
                return torch.load(io.BytesIO(file.read(where.length)), map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError) as error:
                raise UserError(f"{file.name} holds something other than a tensor under {key}.") from error


def _relative(low: list[int], high: list[int], origin: Any) -> Box:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(low, high, origin, strict=True))


@dataclass(frozen=True)
class Section:
    """The weights, or one kind of optimizer state, under the model's own tensor names."""

    checkpoint: Checkpoint
    prefix: str

    def read(self, key: str, box: Box) -> Tensor:
        return self.checkpoint.read(self.prefix + key, box)
