"""Vocabulary-parallel losses that take each chunk's gradient at once, so no logits are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hdkernels.matmul import add_weight_gradient
from hdtrain.data.sample import NO_TARGET
from hdtrain.distributed.accumulation import WeightGradient
from hdtrain.fusion.compiler import fused

# Logits exist for this many (row, id) pairs at a time.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}

# From this rank's logits of some rows, those rows, and whether a gradient is wanted:
# [rows, any] values, and the gradient of the loss with respect to these logits.
OfChunk = Callable[[Tensor, slice, bool], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class CrossEntropy:
    vocab_range: slice  # the ids whose rows this rank holds; the weight's later rows are padding
    group: dist.ProcessGroup
    fuse: bool
    tied_here: bool  # a lookup on this rank reads the same weight
    z_loss: float = 0.0  # times the squared log-sum-exp. It is in the gradient, and not in the returned loss
    cap: float | None = None  # the logits are cap · tanh(product / cap)

    def capped(self, products: Tensor) -> Tensor:
        """In place."""
        return products.div_(self.cap).tanh_().mul_(self.cap) if self.cap else products

    def __call__(self, x: Tensor, weight: Tensor, targets: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of the rows `x`, each times `scale`, and each row's log-probability of its target (or 0)."""
        supervised = targets != NO_TARGET
        shares = scale * supervised

        def of_chunk(logits: Tensor, rows: slice, with_grad: bool) -> tuple[Tensor, Tensor | None]:
            return self.of_chunk(logits, targets[rows, None], shares[rows, None] if with_grad else None)

        zero, logprobs = self.chunked(x, weight, of_chunk)
        logprobs = torch.where(supervised, logprobs.flatten(), 0)
        return zero - (shares * logprobs).sum(), logprobs

    def chunked(self, x: Tensor, weight: Tensor, of_chunk: OfChunk, copies: int = 1) -> tuple[Tensor, Tensor]:
        """A zero whose backward pass gives the gradients of `of_chunk`, and its values of all rows.

        A loss that needs several `copies` of its logits gets smaller chunks.
        """
        if self.cap:
            of_chunk, copies = partial(self._through_the_cap, of_chunk), copies + 1
        rows = max(1, CHUNK_ELEMENTS[x.device.type] // (copies * len(weight)))
        return _ChunkedLoss.apply(x, weight, of_chunk, rows, self.tied_here, torch.is_grad_enabled())

    def _through_the_cap(self, of_chunk: OfChunk, products: Tensor, rows: slice, with_grad: bool) -> tuple[Tensor, Any]:
        # From the product: near the cap, a logit in bf16 would say little of the slope.
        slope = (products / (self.cap or 1)).cosh_().pow_(-2) if with_grad else 1
        values, dlogits = of_chunk(self.capped(products), rows, with_grad)
        return values, None if dlogits is None else dlogits.mul_(slope)

    @property
    def width(self) -> int:
        return self.vocab_range.stop - self.vocab_range.start

    def of_chunk(self, logits: Tensor, targets: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The targets' log-probabilities. With each row's share of the loss, also the gradient of the logits."""
        columns = targets - self.vocab_range.start
        return (self._fused if self.fuse else self._in_place)(logits, columns, self.width, shares)

    def likelihoods(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[rows, 2]: each target's log-probability, and 1 where it is not the first of the likeliest ids."""
        logits[:, self.width :] = -torch.inf
        peak, column = logits.max(1, keepdim=True)
        is_peak = peak == self.over_ranks(peak.float().clone(), dist.ReduceOp.MAX)
        likeliest = self.over_ranks(torch.where(is_peak, self.vocab_range.start + column, 2**31), dist.ReduceOp.MIN)
        # Unfused: what is compiled for these few rows would serve training too.
        logprobs, _ = self._in_place(logits, targets - self.vocab_range.start, self.width, None)
        return torch.cat([logprobs, likeliest != targets], 1)

    def _in_place(self, logits: Tensor, columns: Tensor, width: int, shares: Tensor | None) -> tuple[Tensor, Any]:
        dtype, logits = logits.dtype, logits.float()
        is_mine = (columns >= 0) & (columns < width)
        logits[:, width:] = -torch.inf
        peak = self.over_ranks(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        logits -= peak
        target = torch.where(is_mine, logits.gather(1, columns * is_mine), 0)
        target, total = self.over_ranks(torch.stack([target, logits.exp_().sum(1, keepdim=True)]))
        if shares is None:
            return target - total.log(), None
        dlogits = logits.mul_(shares / self._divisor(peak, total)).scatter_add_(1, columns * is_mine, -shares * is_mine)
        return target - total.log(), dlogits.to(dtype)

    def _fused(self, logits: Tensor, columns: Tensor, width: int, shares: Tensor | None) -> tuple[Tensor, Any]:
        own_peak, own_total, target = fused(_softmax_statistics)(logits, columns, width)
        peak = self.over_ranks(own_peak.clone(), dist.ReduceOp.MAX)
        target, total = self.over_ranks(torch.stack([target, own_total * (own_peak - peak).exp()]))
        if shares is None:
            return target - peak - total.log(), None
        dlogits = fused(_logit_gradient)(logits, columns, width, peak, self._divisor(peak, total), shares)
        return target - peak - total.log(), dlogits

    def _divisor(self, peak: Tensor, total: Tensor) -> Tensor:
        """Of exp(logit − peak) in the gradient. The z-loss adds a multiple of the probabilities."""
        return total / (1 + 2 * self.z_loss * (peak + total.log())) if self.z_loss else total

    def over_ranks(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(tensor, op, self.group)
        return tensor


def _softmax_statistics(logits: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of this rank's `width` logits: the largest, the sum of exp(logit − largest), and the target's or else 0."""
    if width == 0:
        zeros = torch.zeros_like(columns, dtype=torch.float32)
        return zeros - torch.inf, zeros, zeros
    logits, is_mine = logits[:, :width].float(), (columns >= 0) & (columns < width)
    peak = logits.amax(1, keepdim=True)
    return (
        peak,
        (logits - peak).exp().sum(1, keepdim=True),
        torch.where(is_mine, logits.gather(1, columns * is_mine), 0),
    )


def _logit_gradient(logits: Tensor, columns: Tensor, width: int, peak: Tensor, total: Tensor, shares: Tensor) -> Tensor:
    column = torch.arange(logits.shape[1], device=logits.device)
    gradient = ((logits.float() - peak).exp() / total - (column == columns).float()) * shares
    return torch.where(column < width, gradient, 0).to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, of_chunk: OfChunk, step: int, tied_here: bool, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        if with_grad:
            dx, ctx.tied_here = torch.empty_like(x), tied_here
            ctx.dweight = WeightGradient(weight) if weight.requires_grad else None
            ctx.save_for_backward(dx)
        of_chunks = []
        for rows in (slice(first, first + step) for first in range(0, len(x), step)):
            values, dlogits = of_chunk(x[rows] @ weight.T, rows, with_grad)
            of_chunks.append(values)
            if dlogits is not None:
                torch.mm(dlogits, weight, out=dx[rows])
                if ctx.dweight:
                    add_weight_gradient(x[rows], dlogits, ctx.dweight.total)
            del dlogits
        values = torch.cat(of_chunks)
        ctx.mark_non_differentiable(values)
        return values.new_zeros(()), values

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        (dx,) = ctx.saved_tensors
        if ctx.dweight is None:
            return dx * grad, None, None, None, None, None
        if not ctx.dweight.in_place:
            return dx * grad, ctx.dweight.for_autograd() * grad, None, None, None, None
        # The weight's gradient is in DDP's buffer already. Megatron scales that buffer, and never the loss.
        torch._assert_async(grad == 1, "The loss was scaled after the head had accumulated its gradient.")
        # Autograd would add up two placeholders for one weight.
        return dx, None if ctx.tied_here else ctx.dweight.for_autograd(), None, None, None, None


@dataclass(frozen=True)
class Logits:
    """`hidden @ weight.T`, under any cap. They are never computed in full."""

    hidden: Tensor  # [tokens, supervised streams, hidden], after the final norm and model.logit_scale
    weight: Tensor  # this rank's shard of the head
    targets: Tensor  # [tokens]
    cross_entropy: CrossEntropy

    @property
    def final(self) -> Tensor:
        return self.hidden[:, -1]

    def of_rows(self, rows: slice) -> Tensor:
        """The final stream's, in this rank's shard, with no gradient."""
        return self.cross_entropy.capped(self.final[rows].detach() @ self.weight.detach().T)

    def next_token_loss(self) -> tuple[Tensor, Tensor]:
        """The summed loss, as the mean over the streams, and the final stream's log-probability of each target."""
        streams = self.hidden.shape[1]
        targets = self.targets[:, None].expand(-1, streams).flatten()
        loss, logprobs = self.cross_entropy(self.hidden.flatten(0, 1), self.weight, targets, scale=1 / streams)
        return loss, logprobs[streams - 1 :: streams]

    def weighted_loss(self, weights: Tensor) -> Tensor:
        """Minus the sum of the final stream's log-probabilities, each times its weight."""
        return self.cross_entropy(self.final, self.weight, self.targets, weights)[0]

    @torch.no_grad()
    def logprobs(self) -> Tensor:
        """[tokens]: the final stream's, of each target, or 0."""
        return self.cross_entropy(self.final, self.weight, self.targets, 1.0)[1]

    @torch.no_grad()
    def likelihoods(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """`CrossEntropy.likelihoods` of other targets. `tokens` are indices, which may repeat."""

        def of_chunk(logits: Tensor, rows: slice, with_grad: bool) -> tuple[Tensor, None]:
            return self.cross_entropy.likelihoods(logits, targets[rows, None]), None

        return self.cross_entropy.chunked(self.final[tokens], self.weight, of_chunk, copies=2)[1]
