"""`optim.offload`: master weights and optimizer state live on the host, and pass through the device for their update.

Megatron's own offloading runs Adam on the host's cores, of which a rank often has one. It also keeps a copy of the
gradients there, and needs Transformer Engine to take the master weights off the device.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from hdtrain.distributed import world
from hdtrain.errors import require
from hdtrain.optim.shards import OwnedState

ELEMENTS_AT_ONCE = 2**23


class _HostMemory(mmap.mmap):
    pinned_at: int | None = None

    def __del__(self) -> None:
        if self.pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


def host_zeros(count: int, size: int) -> tuple[Tensor, ...]:
    """Flat float32 tensors, pinned beside a GPU. torch's pinned allocator would round them up to a power of two."""
    memory = _HostMemory(-1, count * size * torch.float32.itemsize)
    zeros = torch.frombuffer(memory, dtype=torch.float32)
    if world.device().type == "cuda":
        error = int(torch.cuda.cudart().cudaHostRegister(zeros.data_ptr(), zeros.nbytes, 0))
        require(
            not error,
            f"optim.offload cannot pin more of the host's memory (CUDA error {error}). `hdtrain plan` says how much "
            "it needs. Give the job more, or train fewer weights, as with lora.rank=16.",
        )
        memory.pinned_at = zeros.data_ptr()
    return zeros.split(size)


def pieces(shards: Iterable[OwnedState]) -> Iterator[OwnedState]:
    for shard in shards:
        for start in range(0, len(shard.master), ELEMENTS_AT_ONCE):
            yield shard.part(start, start + ELEMENTS_AT_ONCE)


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Two, so that one piece comes while another goes."""
    return [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []


def update_on_device(shards: Iterable[OwnedState], update: Callable[[OwnedState], None]) -> None:
    """`update` changes a copy of each piece in place. On return, the host has the results."""
    device = world.device()
    streams = _side_streams(device)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for at, piece in enumerate(pieces(shards)):
        with torch.cuda.stream(streams[at % len(streams)]) if streams else nullcontext():
            kept = [piece.master, *piece.state.values()]
            master, *state = copies = [values.to(device, non_blocking=True, copy=True) for values in kept]
            update(replace(piece, master=master, state=dict(zip(piece.state, state, strict=True))))
            for values, copy in zip(kept, copies, strict=True):
                values.copy_(copy, non_blocking=True)
    for stream in streams:
        stream.synchronize()
