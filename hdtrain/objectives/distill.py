"""KL(teacher ‖ student) over the whole vocabulary. The teacher's last hidden states are kept, and never its logits."""

from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.errors import require
from hdtrain.fusion.compiler import fused_if
from hdtrain.model.batch import Batch
from hdtrain.model.loss import Logits
from hdtrain.objectives.base import HeadResult, Objective

LOGIT_COPIES = 4  # about how many times the cross-entropy's memory a chunk takes


class Distill(Objective):
    metrics = ("kl", "next_token")

    def __init__(self, temperature: float = 1.0, next_token: float = 0.0) -> None:
        self.temperature, self.next_token = float(temperature), float(next_token)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(config.distill.temperature, config.distill.next_token)

    def check(self, config: Config) -> None:
        super().check(config)
        require(not config.data.pairs, "data.pairs is true, but distillation reads text or conversations.")

    def reference_model(self, config: Config) -> tuple[str, str | None]:
        return "distill.teacher", config.distill.teacher

    def keep(self, logits: Logits, batch: Batch) -> Logits:
        return logits

    def at_head(self, logits: Logits, batch: Batch) -> HeadResult:
        teacher, head, temperature = batch.of_reference, logits.cross_entropy, self.temperature
        columns, supervised = logits.targets[:, None] - head.vocab_range.start, batch.supervised[:, None]

        def of_chunk(ours: Tensor, rows: slice, with_grad: bool) -> tuple[Tensor, Tensor | None]:
            theirs: Tensor = teacher.of_rows(rows)
            both = ours, theirs, head.width
            peaks = head.over_ranks(fused_if(head.fuse, _peaks)(*both), dist.ReduceOp.MAX)
            sums = head.over_ranks(fused_if(head.fuse, _sums)(*both, peaks, columns[rows], temperature))
            our_total, their_total, weighted_gap, plain_total, target = sums.unbind(1)
            kl = weighted_gap / their_total + (our_total / their_total).log()
            values = torch.stack([kl, target - plain_total.log()], 1)
            if not with_grad:
                return values, None
            known = *both, peaks, sums, columns[rows], supervised[rows]
            return values, fused_if(head.fuse, _kl_gradient)(*known, temperature, self.next_token)

        zero, values = head.chunked(logits.final, logits.weight, of_chunk, LOGIT_COPIES)
        values = torch.where(supervised, values, 0)
        kl, logprob = values.sum(0, dtype=torch.float64)
        loss = (1 - self.next_token) * temperature**2 * kl - self.next_token * logprob
        return HeadResult(zero + loss.float(), torch.stack([loss, kl, -logprob]), values[:, 1].contiguous())


def _is_an_id(logits: Tensor, width: int) -> Tensor:
    """The columns from `width` on are padding."""
    return torch.arange(logits.shape[1], device=logits.device) < width


def _peaks(ours: Tensor, theirs: Tensor, width: int) -> Tensor:
    is_an_id = _is_an_id(ours, width)
    return torch.stack([torch.where(is_an_id, each.float(), -torch.inf).amax(1) for each in (ours, theirs)], 1)


def _sums(ours: Tensor, theirs: Tensor, width: int, peaks: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """[rows, 5] over this rank's ids. Logits count from their peak."""
    is_an_id, is_mine = _is_an_id(ours, width), (columns >= 0) & (columns < width)
    ours, theirs = ours.float() - peaks[:, :1], theirs.float() - peaks[:, 1:]
    their_odds = (theirs / temperature).exp()

    def total(values: Tensor) -> Tensor:
        return torch.where(is_an_id, values, 0).sum(1)

    our_total = total((ours / temperature).exp())
    weighted_gap = total(their_odds * (theirs - ours)) / temperature
    plain_total = our_total if temperature == 1 else total(ours.exp())
    target = torch.where(is_mine, ours.gather(1, columns * is_mine), 0)[:, 0]
    return torch.stack([our_total, total(their_odds), weighted_gap, plain_total, target], 1)


def _kl_gradient(
    ours: Tensor,
    theirs: Tensor,
    width: int,
    peaks: Tensor,
    sums: Tensor,
    columns: Tensor,
    supervised: Tensor,
    temperature: float,
    next_token: float,
) -> Tensor:
    shifted = ours.float() - peaks[:, :1]
    student = (shifted / temperature).exp() / sums[:, 0:1]
    teacher = ((theirs.float() - peaks[:, 1:]) / temperature).exp() / sums[:, 1:2]
    gradient = (1 - next_token) * temperature * (student - teacher)
    if next_token:
        is_target = torch.arange(ours.shape[1], device=ours.device) == columns
        gradient = gradient + next_token * (shifted.exp() / sums[:, 3:4] - is_target.float())
    return torch.where(_is_an_id(ours, width) & supervised, gradient, 0).to(ours.dtype)
