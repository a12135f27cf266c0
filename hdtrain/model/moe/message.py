"""An all-to-all that travels while its rank computes, in both passes.

Autograd retraces the forward pass in reverse. So a gradient leaves where the rows were waited for, and is waited for
where they left: behind the gradient of the same work, and in the same order on every rank.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Message:
    """`sent` and `received` count rows for each rank of `group`."""

    def __init__(self, rows: Tensor, group: dist.ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._trip = _Trip(group, sent, received)
        self._receipt = _Send.apply(rows, self._trip)

    def wait(self) -> Tensor:
        return _Receive.apply(self._receipt, self._trip)


class _Trip:
    """It holds its buffers only under way, since the graph holds it."""

    def __init__(self, group: dist.ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._group, self._sizes = group, (received, sent)
        self._under_way: list[tuple[Any, Tensor]] = []

    def start(self, rows: Tensor, back: bool) -> Tensor:
        """Returns an empty tensor, which joins both ends in the graph."""
        received, sent = self._sizes[::-1] if back else self._sizes
        arriving = rows.new_empty(sum(received), rows.shape[1])
        work = dist.all_to_all_single(arriving, rows.contiguous(), received, sent, self._group, async_op=True)
        self._under_way.append((work, arriving))
        return rows.new_empty(0)

    def finish(self) -> Tensor:
        work, arriving = self._under_way.pop()
        work.wait()
        return arriving


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.start(rows, back=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, receipt: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.finish(), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, receipt: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.finish()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.start(grad, back=True), None
