"""Grouped-query attention over streams, and KV-Mirror."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from hdtrain.method.plan import LayerPlan, Streams
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder, select_streams
from hdtrain.model.fused_norms import FusedRotaryHeads
from hdtrain.model.mixers.core_attention import CoreAttention
from hdtrain.model.recompute import recomputable
from hdtrain.model.rope import row_positions
from hdtrain.spec.recompute import Recompute

KeysValues = dict[int, tuple[Tensor, Tensor]]  # reading layer → what its mixer's `kv_shapes` lists


def project(linear: nn.Module, x: Tensor) -> Tensor:
    """A mixer's first matmul."""
    return recomputable(Recompute.PROJECTIONS, lambda x: linear(x)[0], x)


class Projections(nn.Module):
    """Named projections of one input. Those that read the same streams are one matmul."""

    def __init__(self, builder: Builder, streams_of: dict[str, Streams]) -> None:
        super().__init__()
        self.groups: dict[Streams, list[str]] = {}
        for key, streams in streams_of.items():
            self.groups.setdefault(streams, []).append(key)
        self.widths = {key: builder.slice_of(key).size[0] for key in streams_of}
        self.linears = nn.ModuleList(map(builder.column_linear, self.groups.values()))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """[tokens / tp, streams, hidden] → [tokens, its streams, its width / tp] for each key."""
        projected: dict[str, Tensor] = {}
        for (streams, keys), linear in zip(self.groups.items(), self.linears, strict=True):
            joined = project(linear, recomputable(Recompute.ELEMENTWISE, select_streams, x, streams))
            projected |= zip(keys, joined.split([self.widths[key] for key in keys], dim=-1), strict=True)
        return projected


class Heads(nn.Module):
    """From the projection of Q or K to its normalised and rotated heads. The norm spans all heads, or each."""

    def __init__(self, builder: Builder, plan: LayerPlan, name: str, into_heads: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        key, across = f"layers.{plan.index}.{name}_norm", builder.model.qk_norm_across_heads
        self.norm = builder.optional_norm(key) if across else nn.Identity()
        self.rotary = builder.rotary_heads(plan.index, None if across else key)
        self.into_heads, self.positions = into_heads, plan.positions
        self.has_unfused_norm = key in builder.specs and (across or not isinstance(self.rotary, FusedRotaryHeads))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.has_unfused_norm and x.is_cuda:  # it would keep a copy of its own
            x = recomputable(Recompute.ELEMENTWISE, Tensor.contiguous, x)
        heads = recomputable(Recompute.PROJECTIONS, self.into_heads, recomputable(Recompute.ELEMENTWISE, self.norm, x))
        return recomputable(Recompute.ELEMENTWISE, self.rotary, heads, batch, self.positions)


class Attention(nn.Module):
    """A mirror layer's K and V weights live in its source layer, where their input is.

    So only finished K and V travel down the pipeline: under GQA they are narrower than the input.
    """

    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        model, self.prefix = builder.model.of_layer(plan.index), f"layers.{plan.index}."
        self.plan, self.head_dim, self.gated = plan, model.head_dim, model.output_gate
        self.tp_group, self.kv_heads = builder.tp_group, model.kv_heads
        self.readers = builder.plan.fed_by(plan.index)
        self.model, self.streams = model, builder.plan.streams
        self.kv_names = "kk" if model.global_attention.values_from_keys else "kv"

        streams_of = {self.prefix + "q": plan.queries}
        if self.gated:
            streams_of[self.prefix + "output_gate"] = plan.queries
        for reader in self.readers:
            streams_of |= {f"layers.{reader.index}.{name}": reader.keys for name in self.kv_names}
        self.projections = Projections(builder, streams_of)
        self.k_heads = nn.ModuleList(Heads(builder, reader, "k", self._kv_heads) for reader in self.readers)
        self.q_heads = Heads(builder, plan, "q", partial(torch.unflatten, dim=-1, sizes=(-1, self.head_dim)))
        self.core = CoreAttention(builder, plan)
        self.output = builder.row_linear(self.prefix + "o")

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """x is [tokens / tp, input_streams, hidden]. Also returns the K and V that a later layer will read."""
        projected, keys_values = self.projections(x), dict(mirrored)
        for reader, k_heads in zip(self.readers, self.k_heads, strict=True):
            k, v = (projected[f"layers.{reader.index}.{name}"] for name in self.kv_names)
            keys_values[reader.index] = k_heads(k, batch), self._values(v)

        k, v = keys_values.pop(self.plan.index)
        out = self.core(self._queries(projected[self.prefix + "q"], batch), k, v, batch)
        if self.gated:
            gate = recomputable(Recompute.ELEMENTWISE, torch.sigmoid, projected[self.prefix + "output_gate"])
            out = recomputable(Recompute.ELEMENTWISE, torch.mul, out, gate.unflatten(-1, (out.shape[2], -1)))
        return self.output(out.flatten(2))[0], keys_values

    def _queries(self, x: Tensor, batch: Batch) -> Tensor:
        q, model = self.q_heads(x, batch), self.model
        if not model.query_growth:
            return q
        steps = row_positions(batch, self.plan.positions, self.streams, q.shape[1]) // model.query_growth_length
        growth = (1 + model.query_growth * steps.log1p()).to(q.dtype)[..., None, None]
        return recomputable(Recompute.ELEMENTWISE, torch.mul, q, growth)

    def _values(self, x: Tensor) -> Tensor:
        v = recomputable(Recompute.PROJECTIONS, self._kv_heads, x)
        return F.rms_norm(v, v.shape[-1:], eps=self.model.norm_eps) if self.model.v_norm else v

    def _kv_heads(self, x: Tensor) -> Tensor:
        """[tokens, streams, width / tp] → the KV heads that this rank's Q heads read."""
        tp, rank = self.tp_group.size(), self.tp_group.rank()
        if tp > self.kv_heads:
            # Each rank projected only a part of one head.
            whole = all_gather_last_dim_from_tensor_parallel_region(x.contiguous(), group=self.tp_group)
            x = whole.narrow(-1, rank * self.kv_heads // tp * self.head_dim, self.head_dim).contiguous()
        return x.unflatten(-1, (-1, self.head_dim))
