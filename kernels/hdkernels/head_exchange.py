"""The delta rule under context parallelism. Its state runs through a whole document, so ranks trade tokens for heads.

Each stream of each key head is on its own. Where the ranks do not divide those, heads of zeros make up the number.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hdkernels.context import ContextShard
from hdkernels.stream_delta_rule import DeltaBackend, stream_delta_rule


def delta_rule_across_ranks(inputs: Sequence[Tensor], shard: ContextShard, backend: DeltaBackend) -> Tensor:
    """`inputs` are those of `stream_delta_rule`, for this rank's tokens, as the result is."""
    (tokens, streams, key_heads, _), ranks = inputs[0].shape, shard.group.size()
    heads, (by_rank, in_order) = streams * key_heads, shard.orders

    def all_tokens(x: Tensor) -> Tensor:
        by_head = F.pad(x.reshape(tokens, heads, -1), (0, 0, 0, -heads % ranks))
        arrived = _AllToAll.apply(by_head.unflatten(1, (ranks, -1)).transpose(0, 1), shard.group)
        return arrived.flatten(0, 1).index_select(0, in_order).view(ranks * tokens, 1, -1, *x.shape[3:])

    q, k, v, log_decay, beta = map(all_tokens, inputs)
    out = stream_delta_rule(q, k, v, log_decay, beta, shard.documents, backend)
    arrived = _AllToAll.apply(out.index_select(0, by_rank).view(ranks, tokens, q.shape[2], -1), shard.group)
    return arrived.transpose(0, 1).flatten(1, 2)[:, :heads].reshape(inputs[2].shape)


class _AllToAll(torch.autograd.Function):
    """Of [ranks, …]. It is its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, arriving = group, x.new_empty(x.shape)
        dist.all_to_all_single(arriving, x.contiguous(), group=group)
        return arriving

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None
