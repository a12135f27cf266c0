"""Copies of rows, sorted by where they go. Copying and summing both gather, so neither needs atomic additions."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hdtrain.fusion.compiler import fused_if


class Sorting:
    """One copy of a row for each of its `targets`, [rows, copies] in int32, and one of padding for `every` target.

    So no kernel or message, ours or Transformer Engine's, is ever empty, and every weight has a gradient. A copy whose
    target is beyond `every` comes after all others.
    """

    def __init__(self, targets: Tensor, every: Tensor) -> None:
        keys, self.order = torch.cat([targets.flatten(), every]).sort(stable=True)
        self.ends = torch.searchsorted(keys, every, right=True, out_int32=True)
        slots = torch.empty_like(self.order).scatter_(0, self.order, torch.arange(len(keys), device=keys.device))
        self.slots_of_row = slots[: targets.numel()].view_as(targets)

    def row_of_slot(self, slots: int) -> Tensor:
        """For padding it is beyond the last row."""
        return self.order[:slots] // self.slots_of_row.shape[1]

    def weights_of_slots(self, weights: Tensor, slots: int) -> Tensor:
        """[rows, copies] → [slots, 1], with 0 for padding."""
        return F.pad(weights.flatten(), (0, len(self.ends))).index_select(0, self.order[:slots])[:, None]


@dataclass(frozen=True)
class Slots:
    row_of_slot: Tensor  # [slots]
    slots_of_row: Tensor  # [rows, copies]
    fuse: bool
    has_gaps: bool = False  # a row with fewer copies names the last slot instead, which is padding and adds 0

    def fill(self, rows: Tensor) -> Tensor:
        return _Move.apply(rows, self, True)

    def sum_by_row(self, slots: Tensor) -> Tensor:
        return _Move.apply(slots, self, False)


def _summed(slots: Tensor, slots_of_row: Tensor) -> Tensor:
    return slots[slots_of_row].sum(1)


def _added_in_turn(slots: Tensor, slots_of_row: Tensor) -> Tensor:
    """As `_summed`, which would be compiled again when rows and gaps together first pass 2³¹ values."""
    return reduce(torch.add, [slots[column].float() for column in slots_of_row.unbind(1)]).to(slots.dtype)


class _Move(torch.autograd.Function):
    """Each direction is the gradient of the other, as padding has no effect."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, slots: Slots, to_slots: bool) -> Tensor:
        ctx.call = slots, not to_slots
        if to_slots:
            return values.index_select(0, slots.row_of_slot)
        if slots.slots_of_row.shape[1] == 1:
            return values.index_select(0, slots.slots_of_row[:, 0])
        if slots.has_gaps and not slots.fuse:  # unfused, the others would store a row for each gap
            return F.embedding_bag(slots.slots_of_row, values, mode="sum", padding_idx=-1)
        return fused_if(slots.fuse, _added_in_turn if slots.has_gaps else _summed)(values, slots.slots_of_row)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(grad, *ctx.call), None, None
