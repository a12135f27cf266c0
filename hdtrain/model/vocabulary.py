"""The two ends of the model, split by vocabulary: n embedding tables, and the output head with its loss."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import VocabParallelEmbedding, gather_from_sequence_parallel_region
from torch import Tensor, nn

from hdtrain.data.sample import NO_TARGET
from hdtrain.engine import world
from hdtrain.model.batch import Batch
from hdtrain.model.parts import Parts, final_streams
from hdtrain.model.placement import Block, place

# Logits exist for this many (token, word) pairs at a time.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}


def _words_per_rank(parts: Parts) -> int:
    """Padded to a multiple of 8 for the matrix units. The padding is never read, saved or given probability."""
    return -(-parts.model.vocab // (8 * parts.tp)) * 8


def _own_words(parts: Parts) -> slice:
    first = parts.tp_rank * _words_per_rank(parts)
    return slice(min(first, parts.model.vocab), min(first + _words_per_rank(parts), parts.model.vocab))


def _place_table(parts: Parts, weight: Tensor, key: str, shared: bool = False) -> None:
    block = Block(key, parts.shapes[key], (_own_words(parts), slice(0, parts.model.hidden)))
    place(weight, [block], split=True, tp_rank=parts.tp_rank, shared=shared)
    if key == "embedding.0" and parts.model.tied_head and parts.execution.parallel.pp > 1:
        # A bucket of its own, so that the distributed optimizer cuts both copies at the same places.
        weight.shared_embedding = True  # type: ignore[attr-defined]


class StreamEmbedding(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.streams = parts.plan.layers[0].input_streams
        self.tables = nn.ModuleList()
        for stream in range(parts.plan.streams):
            table = VocabParallelEmbedding(
                _words_per_rank(parts) * parts.tp,
                parts.model.hidden,
                config=parts.config,
                init_method=parts.config.init_method,
                reduce_scatter_embeddings=True,
            )
            _place_table(parts, table.weight, f"embedding.{stream}")
            self.tables.append(table)

    def forward(self, tokens: Tensor) -> Tensor:
        """[tokens] → [tokens / tp, streams, hidden]. In memory, stream k of token t is row n·t + k."""
        return torch.cat([table(tokens[None]) for table in list(self.tables)[-self.streams :]], dim=1)


class Head(nn.Module):
    def __init__(self, parts: Parts, tied_weight: Tensor | None) -> None:
        """`tied_weight` is E_0, where the head is tied and this pipeline rank holds the tables."""
        super().__init__()
        self.tp_group, self.words, self.supervise = parts.tp_group, _own_words(parts), parts.plan.hd.supervise
        self.norm = parts.norm("final_norm")
        if tied_weight is None:
            shape, tied = (_words_per_rank(parts), parts.model.hidden), parts.model.tied_head
            tied_weight = nn.Parameter(torch.empty(shape, dtype=parts.execution.dtype, device=world.device()))
            _place_table(parts, tied_weight, "embedding.0" if tied else "head", shared=tied)
        self.weight = tied_weight

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """[tokens / tp, streams, hidden] → the summed loss, and each token's log-probability of its target (or 0).

        Where all streams are supervised the loss is their mean, and the log-probabilities are the final stream's.
        """
        if self.supervise == "sum":
            x = x.sum(1, keepdim=True)  # before the norm, so that replicated streams leave the logits as they were
        elif self.supervise == "final" or not self.training:
            x = final_streams(x, 1)
        x, streams = gather_from_sequence_parallel_region(self.norm(x), group=self.tp_group), x.shape[1]
        targets = batch.targets[:, None].expand(-1, streams).flatten()
        loss, logprobs = _ChunkedLoss.apply(
            x.flatten(0, 1), self.weight, targets, self.words, self.tp_group, torch.is_grad_enabled()
        )
        return loss / streams, logprobs[streams - 1 :: streams]


class _ChunkedLoss(torch.autograd.Function):
    """Vocabulary-parallel cross-entropy that takes each chunk's gradient at once, so no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, words: slice, group: dist.ProcessGroup, with_grad: bool
    ) -> tuple[Tensor, Tensor]:
        def over_ranks(tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
            if group.size() > 1:
                dist.all_reduce(tensor, op, group)
            return tensor

        supervised, is_mine = targets != NO_TARGET, ((targets >= words.start) & (targets < words.stop))[:, None]
        column = (targets[:, None] - words.start) * is_mine
        logprobs = x.new_empty(len(x), dtype=torch.float32)
        if with_grad:
            dx, dweight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        step = max(1, CHUNK_ELEMENTS[x.device.type] // len(weight))
        for rows in (slice(first, first + step) for first in range(0, len(x), step)):
            logits = (x[rows] @ weight.T).float()
            logits[:, words.stop - words.start :] = -torch.inf
            logits -= over_ranks(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
            target = torch.where(is_mine[rows], logits.gather(1, column[rows]), 0)
            target, total = over_ranks(torch.stack([target, logits.exp_().sum(1, keepdim=True)]))
            logprobs[rows] = torch.where(supervised[rows], (target - total.log())[:, 0], 0)
            if with_grad:
                logits *= supervised[rows, None] / total
                dlogits = logits.scatter_add_(1, column[rows], -is_mine[rows].float()).to(x.dtype)
                torch.mm(dlogits, weight, out=dx[rows])
                dweight += dlogits.T @ x[rows]
        if with_grad:
            ctx.save_for_backward(dx, dweight)
        ctx.mark_non_differentiable(logprobs)
        return -logprobs.sum(), logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        return dx * grad, (dweight * grad).to(dx.dtype), None, None, None, None
