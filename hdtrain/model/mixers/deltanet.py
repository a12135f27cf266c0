"""Gated DeltaNet. Each stream of each document has a convolution and a state of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.stream_delta_rule import in_fla, in_torch
from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.mixers.attention import KeysValues, project
from hdtrain.model.mixers.convolution import convolved
from hdtrain.model.mixers.recurrence import choose_recurrent_backend, recur
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute

BACKENDS = {"fla": in_fla, "torch": in_torch}


class GatedDeltaNet(nn.Module):
    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        prefix, self.sizes, self.fuse = f"layers.{plan.index}.deltanet.", builder.model.deltanet, builder.execution.fuse
        keys = [prefix + name for name in ("q", "k", "v", "output_gate", "beta", "dt")]
        self.widths = [builder.slice_of(key).size[0] for key in keys]
        self.conv = builder.parameter(*(f"{key}_conv" for key in keys[:3]))
        self.A_log, self.dt_bias = builder.parameter(prefix + "A_log"), builder.parameter(prefix + "dt_bias")
        self.projections = builder.column_linear(keys)
        self.backend = BACKENDS[choose_recurrent_backend(builder.execution)]
        self.norm = builder.norm(prefix + "norm")
        self.output = builder.row_linear(prefix + "o")

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """As `Attention.forward`. It has no keys and values."""
        sizes = self.sizes
        qkv, gate, beta, dt = project(self.projections, x).split([len(self.conv), *self.widths[3:]], dim=-1)
        q, k, v = convolved(qkv, self.conv, None, batch, self.fuse).split(self.widths[:3], dim=-1)
        q, k, v = q.unflatten(-1, (-1, sizes.key_dim)), k.unflatten(-1, (-1, sizes.key_dim)), self._value_heads(v)
        log_decay = -self.A_log.float().exp() * F.softplus(dt.float() + self.dt_bias)
        out = recur([q, k, v, log_decay, beta.sigmoid()], batch, self.backend)
        out, gate = (recomputable(Recompute.ELEMENTWISE, *each) for each in ((self.norm, out), (F.silu, gate)))
        return self.output(recomputable(Recompute.ELEMENTWISE, torch.mul, out.flatten(2), gate))[0], {}

    def _value_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.sizes.value_dim))
