"""The index that Megatron and torch read: one pickle of all tensors. We read it only where ours is missing."""

import io
import json
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from hdtrain.checkpoint.index import Chunk, Index
from hdtrain.errors import UserError

_PROTOCOL = 3  # the last without frames, and whose back references carry their own numbers
_BATCH = 128  # tensors
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CLASSES = {
    "torch": {"Size", "float32", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "pathlib": {"PosixPath"},
}


class _Unpickler(pickle.Unpickler):
    """torch reads a checkpoint's index with plain pickle, which runs whatever the file says."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "pathlib._local":  # where Python 3.13, and no other, defines its paths
            module = "pathlib"
        if name not in _CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class MegatronIndex:
    def __init__(self, folder: Path) -> None:
        try:
            with open(folder / ".metadata", "rb") as file:
                self._index = _Unpickler(file).load()
        except (pickle.UnpicklingError, EOFError, OSError) as error:
            raise UserError(f"Cannot read {folder / '.metadata'}: {error}.") from error

    def chunks(self, key: str) -> list[Chunk]:
        if (tensor := self._index.state_dict_metadata.get(key)) is None:
            return []
        dtype, found = str(tensor.properties.dtype).removeprefix("torch."), []
        for chunk in tensor.chunks:
            where = self._index.storage_data[metadata.MetadataIndex(key, chunk.offsets)]
            place = where.relative_path, where.offset, where.length
            found.append(Chunk(key, dtype, tensor.size, chunk.offsets, chunk.sizes, *place))
        return found


_size = lru_cache(maxsize=2**12)(torch.Size)  # so that a batch pickles each once


@cache
def _properties(dtype: str) -> metadata.TensorProperties:
    return metadata.TensorProperties(getattr(torch, dtype))


def _tensor(chunks: list[Chunk]) -> metadata.TensorStorageMetadata:
    boxes = [metadata.ChunkStorageMetadata(_size(tuple(each.offsets)), _size(tuple(each.sizes))) for each in chunks]
    return metadata.TensorStorageMetadata(_properties(chunks[0].dtype), _size(tuple(chunks[0].shape)), boxes)


def _places(tensors: list[list[Chunk]]) -> Iterator[tuple[metadata.MetadataIndex, _StorageInfo]]:
    for chunks in tensors:
        for at, chunk in enumerate(chunks):
            yield metadata.MetadataIndex(chunk.key, chunk.offsets, at), _StorageInfo(*chunk[-3:])


def _pickled_items(items: dict[Any, Any]) -> bytes:
    """What adds these items to the dict that is being read."""
    empty = pickle.dumps({}, _PROTOCOL).removesuffix(pickle.STOP)
    return pickle.dumps(items, _PROTOCOL).removeprefix(empty).removesuffix(pickle.STOP)


def write_megatron_index(folder: Path, index: Index) -> None:
    """Its two dicts would take gigabytes for a large model, so their items are pickled in batches and spliced in."""
    gap: Any = "a dict goes here"
    whole = metadata.Metadata(gap, storage_data=gap)
    whole.version = "1.0.0"  # of torch's format
    pickler = pickle.Pickler(frame := io.BytesIO(), _PROTOCOL)
    pickler.fast = True  # no back references, whose numbers the batches would use again
    pickler.dump(whole)
    start, middle, end = frame.getvalue().split(pickle.BINUNICODE + len(gap).to_bytes(4, "little") + gap.encode())

    tensors = index.tensors()
    with open(folder / ".metadata", "wb") as file, tempfile.TemporaryFile(dir=folder) as places:
        file.write(start + pickle.EMPTY_DICT)
        while batch := list(islice(tensors, _BATCH)):
            file.write(_pickled_items({chunks[0].key: _tensor(chunks) for chunks in batch}))
            places.write(_pickled_items(dict(_places(batch))))
        file.write(middle + pickle.EMPTY_DICT)
        places.seek(0)
        shutil.copyfileobj(places, file)
        file.write(end)
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
