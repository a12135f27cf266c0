"""Attention whose keys are spread over ranks. Each rank fetches those that its queries see, and keeps none."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hdkernels.backend import Backend
from hdkernels.documents import Documents


@dataclass(frozen=True, eq=False)
class Exchange:
    """One all-to-all, from each rank's own tokens to the keys of its `documents`. A token may be several rows."""

    group: dist.ProcessGroup
    tokens: int  # on each rank
    leaving: Tensor  # own tokens, for one rank after the other
    sent: list[int]
    received: list[int]
    keys: Tensor  # among the tokens that arrive; two chunks of one document share some
    queries: Tensor  # the own tokens that have any key
    own_keys: Tensor  # the last key of each
    documents: Documents

    def __call__(self, rows: Tensor) -> Tensor:
        """`fetch`, for autograd."""
        return _Fetch.apply(rows, self)

    def fetch(self, rows: Tensor) -> Tensor:
        leaving = rows.unflatten(0, (self.tokens, -1)).index_select(0, self.leaving)
        arrived = self._all_to_all(leaving, self.sent, self.received)
        del leaving
        return arrived.index_select(0, self.keys).flatten(0, 1)

    def give_back(self, grad: Tensor, rows: int) -> Tensor:
        """The gradient of `fetch`, for an input of so many rows."""
        grad = grad.unflatten(0, (len(self.keys), rows // self.tokens))
        summed = grad.new_zeros(sum(self.received), *grad.shape[1:]).index_add_(0, self.keys, grad)
        returned = self._all_to_all(summed, self.received, self.sent)
        del summed
        # Rank by rank, so that the sum has one order, and in float32 at least.
        exact = torch.promote_types(grad.dtype, torch.float32)
        total = grad.new_zeros(self.tokens, *grad.shape[1:], dtype=exact)
        for tokens, part in zip(self.leaving.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, tokens, part.to(exact))
        return total.to(grad.dtype).flatten(0, 1)

    def _all_to_all(self, leaving: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arriving = leaving.new_empty(sum(received), *leaving.shape[1:])
        dist.all_to_all_single(arriving, leaving, received, sent, self.group)
        return arriving


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange, ctx.rows = exchange, len(rows)
        return exchange.fetch(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.give_back(grad, ctx.rows), None


@dataclass(frozen=True)
class AcrossRanks:
    """A `Backend` that is given this rank's K and V. Its backward pass fetches the others again."""

    backend: Backend
    exchange: Exchange

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None
    ) -> tuple[Tensor, Tensor]:
        k, v = self.exchange.fetch(k), self.exchange.fetch(v)
        if not len(q):
            return q, q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32))
        return self.backend.forward(q, k, v, documents, window)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        documents: Documents,
        window: int | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, k, v = len(k), self.exchange.fetch(k), self.exchange.fetch(v)
        dq, dk, dv = self.backend.backward(grad, q, k, v, out, lse, documents, window) if len(q) else (q, k, v)
        del k, v
        return dq, self.exchange.give_back(dk, rows), self.exchange.give_back(dv, rows)
