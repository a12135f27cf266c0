"""Vocabulary-parallel cross-entropy that takes each chunk's gradient at once, so no logits are kept."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hdkernels.products import add_weight_gradient
from hdtrain.data.sample import NO_TARGET
from hdtrain.engine.accumulation import WeightGradient
from hdtrain.engine.compiler import fused

# Logits exist for this many (row, id) pairs at a time.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class CrossEntropy:
    vocab_range: slice  # the ids whose rows this rank holds; the weight's later rows are padding
    group: dist.ProcessGroup
    fuse: bool
    tied_here: bool  # a lookup on this rank reads the same weight
    z_loss: float = 0.0  # times the squared log-sum-exp. It is in the gradient, and not in the returned loss

    def __call__(self, x: Tensor, weight: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """`scale` times the summed loss of the rows `x`, and each row's log-probability of its target (or 0)."""
        return _ChunkedLoss.apply(x, weight, targets, scale, self, torch.is_grad_enabled())

    def of_chunk(self, logits: Tensor, targets: Tensor, shares: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The targets' log-probabilities. With each row's share of the loss, also the gradient of the logits."""
        width, columns = self.vocab_range.stop - self.vocab_range.start, targets - self.vocab_range.start
        return (self._fused if self.fuse else self._in_place)(logits, columns, width, shares)

    def _in_place(self, logits: Tensor, columns: Tensor, width: int, shares: Tensor | None) -> tuple[Tensor, Any]:
        dtype, logits = logits.dtype, logits.float()
        is_mine = (columns >= 0) & (columns < width)
        logits[:, width:] = -torch.inf
        peak = self._over_ranks(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        logits -= peak
        target = torch.where(is_mine, logits.gather(1, columns * is_mine), 0)
        target, total = self._over_ranks(torch.stack([target, logits.exp_().sum(1, keepdim=True)]))
        if shares is None:
            return target - total.log(), None
        dlogits = logits.mul_(shares / self._divisor(peak, total)).scatter_add_(1, columns * is_mine, -shares * is_mine)
        return target - total.log(), dlogits.to(dtype)

    def _fused(self, logits: Tensor, columns: Tensor, width: int, shares: Tensor | None) -> tuple[Tensor, Any]:
        own_peak, own_total, target = fused(_softmax_statistics)(logits, columns, width)
        peak = self._over_ranks(own_peak.clone(), dist.ReduceOp.MAX)
        target, total = self._over_ranks(torch.stack([target, own_total * (own_peak - peak).exp()]))
        if shares is None:
            return target - peak - total.log(), None
        dlogits = fused(_logit_gradient)(logits, columns, width, peak, self._divisor(peak, total), shares)
        return target - peak - total.log(), dlogits

    def _divisor(self, peak: Tensor, total: Tensor) -> Tensor:
        """Of exp(logit − peak) in the gradient. The z-loss adds a multiple of the probabilities."""
        return total / (1 + 2 * self.z_loss * (peak + total.log())) if self.z_loss else total

    def _over_ranks(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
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
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, scale: float, loss: CrossEntropy, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        targets = targets[:, None]
        supervised, logprobs = targets != NO_TARGET, x.new_empty(len(x), 1, dtype=torch.float32)
        if with_grad:
            dx, ctx.dweight, ctx.tied_here = torch.empty_like(x), WeightGradient(weight), loss.tied_here
            ctx.save_for_backward(dx)
        step = max(1, CHUNK_ELEMENTS[x.device.type] // len(weight))
        for rows in (slice(first, first + step) for first in range(0, len(x), step)):
            shares = scale * supervised[rows] if with_grad else None
            logprobs[rows], dlogits = loss.of_chunk(x[rows] @ weight.T, targets[rows], shares)
            if dlogits is not None:
                torch.mm(dlogits, weight, out=dx[rows])
                add_weight_gradient(x[rows], dlogits, ctx.dweight.total)
            del dlogits
        logprobs = torch.where(supervised, logprobs, 0).flatten()
        ctx.mark_non_differentiable(logprobs)
        return -scale * logprobs.sum(), logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        (dx,) = ctx.saved_tensors
        if not ctx.dweight.in_place:
            return dx * grad, ctx.dweight.for_autograd() * grad, None, None, None, None
        # The weight's gradient is in DDP's buffer already. Megatron scales that buffer, and never the loss.
        torch._assert_async(grad == 1, "The loss was scaled after the head had accumulated its gradient.")
        # Autograd would add up two placeholders for one weight.
        return dx, None if ctx.tied_here else ctx.dweight.for_autograd(), None, None, None, None
