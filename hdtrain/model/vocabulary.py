"""The two ends of the model, split by vocabulary: n embedding tables, and the output head."""

from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor, nn

from hdtrain.distributed import world
from hdtrain.distributed.accumulation import WeightGradient
from hdtrain.distributed.placement import TensorSlice, place
from hdtrain.method.plan import Streams
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder, select_streams
from hdtrain.model.loss import CrossEntropy, Logits
from hdtrain.partition.parameters import vocab_per_rank


def _vocab_range(builder: Builder) -> slice:
    """The ids of this rank. Rows beyond them are padding, which is never saved or given probability."""
    rows, vocab = vocab_per_rank(builder.model, builder.tp), builder.model.vocab
    return slice(min(builder.tp_rank * rows, vocab), min((builder.tp_rank + 1) * rows, vocab))


def _table_weight(builder: Builder, key: str, shared: bool = False) -> nn.Parameter:
    shape = vocab_per_rank(builder.model, builder.tp), builder.model.hidden
    weight = nn.Parameter(torch.empty(shape, dtype=builder.execution.dtype, device=world.device()))
    tensor_slice = TensorSlice(key, builder.specs[key].shape, (_vocab_range(builder), slice(0, builder.model.hidden)))
    place(weight, [tensor_slice], split=True, tp_rank=builder.tp_rank, shared=shared)
    if key == "embedding.0" and builder.model.tied_head and builder.execution.parallel.pp > 1:
        # A bucket of its own, so that the distributed optimizer cuts both copies at the same places.
        weight.shared_embedding = True  # type: ignore[attr-defined]
    return weight


class _Lookup(torch.autograd.Function):
    """Its gradient is added to the rows that were read. torch's own would be as large as the table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return weight.index_select(0, rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gradient = WeightGradient(ctx.weight)
        gradient.total.index_add_(0, ctx.rows, grad.float())
        return gradient.for_autograd(), None


class Table(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rows: Tensor) -> Tensor:
        return _Lookup.apply(self.weight, rows)


class StreamEmbedding(nn.Module):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.streams, self.tp_group = builder.plan.layers[0].input_streams, builder.tp_group
        self.first_id, self.rows = _vocab_range(builder).start, vocab_per_rank(builder.model, builder.tp)
        # Rounded to the model's precision, as the families that have one were trained.
        self.scale = torch.tensor(builder.model.embedding_scale, dtype=builder.dtype, device="cpu").item()
        self.tables = nn.ModuleList(
            Table(_table_weight(builder, f"embedding.{at}")) for at in range(builder.plan.streams)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """[tokens] → [tokens / tp, streams, hidden]. In memory, stream k of token t is row n·t + k."""
        if self.tp_group.size() == 1:
            return self._look_up(tokens)
        offsets = tokens - self.first_id
        rows = offsets.clamp(0, self.rows - 1)
        found = self._look_up(rows) * (rows == offsets)[:, None, None]
        return reduce_scatter_to_sequence_parallel_region(found, group=self.tp_group)

    def _look_up(self, rows: Tensor) -> Tensor:
        found = torch.stack([table(rows) for table in list(self.tables)[-self.streams :]], dim=1)
        return found if self.scale == 1 else found * self.scale


class Head(nn.Module):
    def __init__(self, builder: Builder, tied_weight: Tensor | None) -> None:
        """`tied_weight` is E_0, where the head is tied and this pipeline rank holds the embeddings."""
        super().__init__()
        plan, tied = builder.plan, builder.model.tied_head
        self.tp_group, self.supervise = builder.tp_group, plan.hd.supervise
        self.norm = builder.norm("final_norm")
        is_looked_up = tied_weight is not None and plan.layers[0].input_streams == plan.streams
        self.scale, cap, fuse = plan.model.logit_scale, plan.model.logit_cap, builder.execution.fuse
        self.cross_entropy = CrossEntropy(_vocab_range(builder), builder.tp_group, fuse, is_looked_up, cap=cap)
        if tied_weight is None:
            tied_weight = _table_weight(builder, "embedding.0" if tied else "head", shared=tied)
        self.weight = tied_weight

    def forward(self, x: Tensor, batch: Batch) -> Logits:
        """`x` is [tokens / tp, streams, hidden]."""
        if self.supervise == "sum":
            x = x.sum(1, keepdim=True)  # before the norm, so that replicated streams leave the logits as they were
        elif self.supervise == "final" or not self.training:
            x = select_streams(x, Streams(1))
        hidden = gather_from_sequence_parallel_region(self.normed(x), group=self.tp_group)
        return Logits(hidden, self.weight, batch.targets, self.cross_entropy)

    def normed(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.scale == 1 else self.norm(x) * self.scale
