"""The files that hold a checkpoint's tensors. Those of frozen weights are written once, and then linked."""

import io
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hdtrain.checkpoint.index import Chunk, Index, packed, unpacked, write_index
from hdtrain.checkpoint.manifest import FROZEN, checksum
from hdtrain.checkpoint.megatron_index import write_megatron_index
from hdtrain.checkpoint.reader import Checkpoint
from hdtrain.distributed.placement import TensorSlice
from hdtrain.files import sync

SavedSlice = tuple[str, TensorSlice, Tensor]  # with its key's prefix


class TensorFile(NamedTuple):
    name: str
    checksum: str
    chunks: bytes  # packed


def on_host(slices: Iterable[SavedSlice]) -> Iterator[SavedSlice]:
    """Copies, as `torch.save` would write all that a view is a part of."""
    for prefix, tensor_slice, values in slices:
        yield prefix, tensor_slice, values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def write_file(path: Path, slices: Iterable[SavedSlice]) -> TensorFile:
    path.parent.mkdir(parents=True, exist_ok=True)  # this machine may not see rank 0's folder yet, or ever
    chunks = write_slices(path, slices)
    return TensorFile(path.name, checksum(path), packed(chunks))


def write_slices(path: Path, slices: Iterable[SavedSlice]) -> list[Chunk]:
    """One after the other, each as `torch.save` writes it."""
    chunks = []
    with open(path, "wb") as file:
        for prefix, tensor_slice, values in slices:
            # torch's archive writer would hide the system's error behind one of its own.
            torch.save(values, archive := io.BytesIO())
            place = path.name, file.tell(), file.write(archive.getbuffer())
            dtype = str(values.dtype).removeprefix("torch.")
            chunks.append(
                Chunk(
                    prefix + tensor_slice.key, dtype, tensor_slice.shape, tensor_slice.offset, tensor_slice.size, *place
                )
            )
        file.flush()
        os.fsync(file.fileno())
    return chunks


def write_indexes(folder: Path, of_ranks: Iterable[bytes]) -> None:
    write_index(folder, chain.from_iterable(map(unpacked, of_ranks)))
    write_megatron_index(folder, Index(folder))


def frozen_files(checkpoint: Checkpoint) -> list[TensorFile]:
    checksums = checkpoint.manifest.files
    chunks: dict[str, list[Chunk]] = {
        name: [] for name in checksums if name == Path(name).name and name.startswith(FROZEN)
    }
    for chunk in chain.from_iterable(Index(checkpoint.folder).tensors()):
        if chunk.file in chunks:
            chunks[chunk.file].append(chunk)
    return [TensorFile(name, checksums[name], packed(own)) for name, own in chunks.items()]


def link_files(files: Iterable[TensorFile], source: Path, target: Path) -> None:
    """A hard link outlives the folder that it came from."""
    target.mkdir(parents=True, exist_ok=True)
    for file in files:
        try:
            # Linux would link a symbolic link itself, which leads nowhere from another folder.
            os.link((source / file.name).resolve(), target / file.name)
        except OSError:  # another file system, or one without hard links
            shutil.copyfile(source / file.name, target / file.name)
            sync(target / file.name)
