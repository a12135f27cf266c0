"""The kernel call of one layer. A module of its own, so that a hook can read its Q, K and V."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hdkernels import available_backends, stream_attention
from hdkernels.exchange import AcrossRanks
from hdkernels.own_token import merged_softmax, merged_softmax_backward
from hdkernels.shared import Earlier, OwnToken, shared_kv_attention
from hdtrain.distributed import world
from hdtrain.distributed.libraries import check_attention
from hdtrain.distributed.settings import Execution
from hdtrain.fusion.compiler import fused_if
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.model.builder import Builder
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute


def is_staircase(layer: LayerPlan) -> bool:
    return layer.cross_stream and layer.query_streams < layer.key_streams


def choose_backend(plan: Plan, layer: LayerPlan, execution: Execution) -> tuple[str, Any]:
    """The backend named by train.attention if it can run this layer, or else the fastest that can."""
    device, head_dim = world.device(), plan.model.of_layer(layer.index).head_dim
    check_attention(execution.attention, device, execution.dtype, plan.model.head_dim)
    needs_lse = is_staircase(layer) or layer.shared_kv or plan.model.attention_sinks
    # Only the kernels with both an LSE and windows take more keys than queries.
    split = execution.parallel.cp > 1
    needs = {"needs_lse": needs_lse or split, "needs_window": layer.window is not None or split}
    able = available_backends(device, execution.dtype, head_dim, may_compile=execution.fuse, **needs)
    fastest = next(name for name in able if name not in execution.avoided_attention)
    name = execution.attention if execution.attention in able else fastest
    return name, able[name]


class CoreAttention(nn.Module):
    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        self.plan, self.query_factor = plan, builder.model.of_layer(plan.index).query_factor
        self.sinks = builder.optional_parameter(f"layers.{plan.index}.sinks")
        _, self.backend = choose_backend(builder.plan, plan, builder.execution)
        fuse = builder.execution.fuse
        self.own_token = OwnToken(fused_if(fuse, merged_softmax), fused_if(fuse, merged_softmax_backward))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        plan = self.plan
        if self.query_factor != 1:
            q = recomputable(Recompute.ELEMENTWISE, torch.mul, q, self.query_factor)
        if not (plan.cross_stream or plan.shared_kv) and plan.query_streams > 1:
            # Folding streams into heads would copy a slice. With a copy for each stream, a single K and V are as any.
            expanded = (x.expand(-1, plan.query_streams, -1, -1) for x in (q, k, v))
            q, k, v = (recomputable(Recompute.ELEMENTWISE, Tensor.contiguous, x) for x in expanded)
        attend: Any = partial(shared_kv_attention, own_token=self.own_token) if plan.shared_kv else stream_attention
        documents, options = batch.documents, {"backend": self.backend, "sinks": self.sinks}
        if isinstance(batch, ContextBatch):
            exchange = batch.shard.exchange(plan.window, own_token=not plan.shared_kv)
            documents, options["backend"] = exchange.documents, AcrossRanks(self.backend, exchange)
            if plan.shared_kv:
                options["earlier"] = Earlier(exchange.queries, torch.arange(len(k), device=k.device), documents)
        return attend(q, k, v, documents, cross_stream=plan.cross_stream, window=plan.window, **options)
