"""Which slice of which unsharded tensor a rank holds.

Initialisation, import, saving, resharding and growth all go through this one description.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

SliceIndex = tuple[slice, ...]


class TensorSource(Protocol):
    def read(self, key: str, index: SliceIndex) -> Tensor:
        """A slice of the unsharded tensor `key`, named as in `spec.tensors`."""


@dataclass(frozen=True)
class TensorSlice:
    """The part `box` of the unsharded tensor `key`, whose shape is `shape`."""

    key: str
    shape: tuple[int, ...]
    box: SliceIndex

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.box)

    @property
    def offset(self) -> tuple[int, ...]:
        return tuple(part.start for part in self.box)


def slice_of(key: str, shape: tuple[int, ...], dim: int = 0, rank: int = 0, ranks: int = 1) -> TensorSlice:
    """One of `ranks` equal parts along `dim`; by default the unsharded tensor."""
    box = [slice(0, size) for size in shape]
    box[dim] = slice(rank * shape[dim] // ranks, (rank + 1) * shape[dim] // ranks)
    return TensorSlice(key, shape, tuple(box))


@dataclass(frozen=True)
class Placement:
    """A local tensor, flattened, is its `blocks` one after the other, then any padding."""

    blocks: tuple[TensorSlice, ...]
    duplicate: bool  # another tensor- or pipeline-parallel rank holds the same slices, and saves them
    is_linear: bool = False  # the weight of one or more linear layers, the head aside

    def slices(self, flat: Tensor, start: int = 0) -> Iterator[tuple[TensorSlice, Tensor]]:
        """Views of `flat`, which holds the local tensor from element `start` on, with the slice that each is.

        The distributed optimizer cuts tensors anywhere, so a slice may be a part of one row.
        """
        first = 0
        for held in self.blocks:
            size, columns = math.prod(held.size), math.prod(held.size[1:])
            at, end = max(start - first, 0), min(start + flat.numel() - first, size)
            while at < end:
                row, column = divmod(at, columns)
                rows = max(1, (end - at) // columns if column == 0 else 1)
                width = min(columns - column, end - at)
                corner, extent = (row, column), (rows, width)
                box = tuple(slice(o + c, o + c + e) for o, c, e in zip(held.offset, corner, extent, strict=False))
                part = TensorSlice(held.key, held.shape, box)
                yield part, flat.narrow(0, first + at - start, rows * width).view(part.size)
                at += rows * width
            first += size


def place(
    tensor: Tensor,
    blocks: Sequence[TensorSlice],
    *,
    split: bool,
    tp_rank: int,
    shared: bool = False,
    is_linear: bool = False,
) -> None:
    """Records what `tensor` holds, for us and, through its attributes, for Megatron.

    `split`: no other tensor-parallel rank holds these values. Otherwise each holds a copy and sees only its own
    rows or heads, so the copies' gradients must be summed. `shared`: it copies a tensor of another pipeline rank.
    """
    duplicate = shared or (not split and tp_rank > 0)
    attributes = {
        "placement": Placement(tuple(blocks), duplicate, is_linear),
        "tensor_model_parallel": split,
        "sequence_parallel": not split,
        "shared": shared,
        "is_a_copy": duplicate,  # so the gradient norm leaves it out
    }
    for name, value in attributes.items():
        setattr(tensor, name, value)


def placement_of(tensor: Tensor) -> Placement:
    return tensor.placement  # type: ignore[attr-defined]


def first_key(tensor: Tensor) -> str:
    """Of its first slice. All its slices are of one part, and train or freeze together."""
    return placement_of(tensor).blocks[0].key


def placed_buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if hasattr(buffer, "placement")]


def slices_of(tensor: Tensor) -> Iterator[tuple[TensorSlice, Tensor]]:
    return placement_of(tensor).slices(tensor.detach().view(-1))


@torch.no_grad()
def fill(module: nn.Module, source: TensorSource | None) -> None:
    """Sets every weight from `source`, one slice at a time. Padding is zero, and without a source all is."""
    for tensor in (*module.parameters(), *placed_buffers(module)):
        fill_tensor(tensor, source)


@torch.no_grad()
def fill_tensor(tensor: Tensor, source: TensorSource | None) -> None:
    tensor.zero_()
    if source is not None:
        for part, view in slices_of(tensor):
            view.copy_(source.read(part.key, part.box))


def free_values(parameter: Tensor) -> None:
    """Until its `data` is set again, it is zeros that take no memory."""
    parameter.data = parameter.new_zeros(()).expand_as(parameter)
