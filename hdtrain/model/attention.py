"""Stream-factorized attention, and KV-Mirror."""

import torch
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.core_attention import CoreAttention
from hdtrain.model.parts import Parts, final_streams
from hdtrain.model.rope import Rope

KeysValues = dict[int, tuple[Tensor, Tensor]]  # reading layer → K and V, each [tokens, streams, kv_heads, d]


class Projections(nn.Module):
    """Named projections of one input. Those that read the same streams are one product."""

    def __init__(self, parts: Parts, streams_of: dict[str, int]) -> None:
        super().__init__()
        self.groups: dict[int, list[str]] = {}
        for key, streams in streams_of.items():
            self.groups.setdefault(streams, []).append(key)
        self.widths = {key: parts.shapes[key][0] // parts.tp for key in streams_of}
        self.linears = nn.ModuleList(parts.column_linear(keys, parts.model.qkv_bias) for keys in self.groups.values())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """[tokens / tp, streams, hidden] → [tokens, its streams, its width / tp] for each key."""
        projected: dict[str, Tensor] = {}
        for (streams, keys), linear in zip(self.groups.items(), self.linears, strict=True):
            joined, _ = linear(final_streams(x, streams))
            projected |= zip(keys, joined.split([self.widths[key] for key in keys], dim=-1), strict=True)
        return projected


class Attention(nn.Module):
    """A mirror layer's K and V weights live in its source layer, where their input is.

    So only finished K and V travel down the pipeline: under GQA they are narrower than the input.
    """

    def __init__(self, parts: Parts, plan: LayerPlan, rope: Rope) -> None:
        super().__init__()
        model, self.prefix = parts.model, f"layers.{plan.index}."
        self.plan, self.head_dim, self.gated = plan, model.head_dim, model.output_gate
        self.tp_group, self.kv_heads = parts.tp_group, model.kv_heads
        self.readers = parts.plan.fed_by(plan.index)

        streams_of = {self.prefix + "q": plan.query_streams}
        if self.gated:
            streams_of[self.prefix + "output_gate"] = plan.query_streams
        self.k_rotaries = nn.ModuleList()
        for reader in self.readers:
            streams_of |= {f"layers.{reader.index}.{name}": reader.key_streams for name in "kv"}
            self.k_rotaries.append(parts.rotary_heads(f"layers.{reader.index}.k_norm", rope))
        self.projections = Projections(parts, streams_of)
        self.q_rotary = parts.rotary_heads(self.prefix + "q_norm", rope)
        self.core = CoreAttention(parts, plan)
        self.output = parts.row_linear(self.prefix + "o", model.output_bias)

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """x is [tokens / tp, input_streams, hidden]. Also returns the K and V that a later layer will read."""
        plan, projected = self.plan, self.projections(x)
        offered = dict(mirrored)
        for reader, rotary in zip(self.readers, self.k_rotaries, strict=True):
            k, v = (self._kv_heads(projected[f"layers.{reader.index}.{name}"]) for name in "kv")
            offered[reader.index] = rotary(k, batch, reader.positions), v

        q = projected[self.prefix + "q"].unflatten(-1, (-1, self.head_dim))
        q = self.q_rotary(q, batch, plan.positions)
        k, v = offered.pop(plan.index)
        out = self.core(q, k, v, batch.documents)
        if self.gated:
            out = out * torch.sigmoid(projected[self.prefix + "output_gate"])[..., None]
        return self.output(out.flatten(2))[0], offered

    def _kv_heads(self, x: Tensor) -> Tensor:
        """[tokens, streams, width / tp] → the KV heads that this rank's Q heads read."""
        tp, rank = self.tp_group.size(), self.tp_group.rank()
        if tp > self.kv_heads:
            # Each rank projected only a part of one head.
            whole = all_gather_last_dim_from_tensor_parallel_region(x.contiguous(), group=self.tp_group)
            x = whole.narrow(-1, rank * self.kv_heads // tp * self.head_dim, self.head_dim).contiguous()
        return x.unflatten(-1, (-1, self.head_dim))
