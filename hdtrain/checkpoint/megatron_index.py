"""The index that Megatron and torch read: one pickle of all tensors. We write it for their sake."""

import json
import pickle
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from hdtrain.checkpoint.index import Chunk, Index

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


@cache
def _properties(dtype: str) -> metadata.TensorProperties:
    return metadata.TensorProperties(getattr(torch, dtype))


def _tensor(chunks: list[Chunk]) -> metadata.TensorStorageMetadata:
    boxes = [metadata.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in chunks]
    return metadata.TensorStorageMetadata(_properties(chunks[0].dtype), torch.Size(chunks[0].shape), boxes)


def _places(index: Index) -> Iterator[tuple[metadata.MetadataIndex, _StorageInfo]]:
    for chunks in index.tensors():
        for at, chunk in enumerate(chunks):
            yield metadata.MetadataIndex(chunk.key, chunk.offsets, at), _StorageInfo(*chunk[-3:])


class _StreamedDict:
    """Pickles as a dict of `items`, without holding them."""

    def __init__(self, items: Iterator[tuple[Any, Any]]) -> None:
        self._items = items

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, self._items


def write_megatron_index(folder: Path, index: Index) -> None:
    """Its two dicts would take gigabytes for a large model, so they never exist here."""
    tensors: Any = _StreamedDict((chunks[0].key, _tensor(chunks)) for chunks in index.tensors())
    everything = metadata.Metadata(tensors, storage_data=_StreamedDict(_places(index)))
    everything.version = "1.0.0"  # of torch's format
    with open(folder / ".metadata", "wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # else it would keep every object, to refer back to it
        pickler.dump(everything)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
