"""Mamba-2. Each stream of each document has a convolution and a state of its own."""

import math

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from hdkernels.stream_state_space import in_fla, in_torch
from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.mixers.attention import KeysValues, project
from hdtrain.model.mixers.convolution import convolved
from hdtrain.model.mixers.recurrence import choose_recurrent_backend, recur
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute

BACKENDS = {"fla": in_fla, "torch": in_torch}


class Mamba2(nn.Module):
    """Ranks share out the heads. Each projects B and C of its own tokens, and they gather those."""

    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        prefix, self.fuse, self.tp_group = f"layers.{plan.index}.mamba.", builder.execution.fuse, builder.tp_group
        by_head, shared = [prefix + name for name in ("x", "output_gate", "dt")], [prefix + "b", prefix + "c"]
        self.widths = [builder.slice_of(key).size[0] for key in by_head]
        self.x_conv, self.x_conv_bias = (builder.parameter(f"{prefix}x_conv{kind}") for kind in ("", "_bias"))
        self.bc_conv = builder.parameter(*(f"{key}_conv" for key in shared))
        self.bc_conv_bias = builder.parameter(*(f"{key}_conv_bias" for key in shared))
        self.A_log, self.dt_bias, self.D = (builder.parameter(prefix + name) for name in ("A_log", "dt_bias", "D"))
        self.bc, self.bc_adapter = builder.parameter(*shared), builder.adapter(shared)
        self.projections = builder.column_linear(by_head)
        self.backend = BACKENDS[choose_recurrent_backend(builder.execution)]
        # Context-parallel ranks share out groups of heads, and each group takes a copy of B and C along.
        self.groups = math.gcd(len(self.A_log), builder.execution.parallel.cp)
        self.norm = builder.norm(prefix + "norm")
        self.output = builder.row_linear(prefix + "o")

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """As `Attention.forward`. It has no keys and values."""
        bc = F.linear(x, self.bc)
        bc = gather_from_sequence_parallel_region(
            self.bc_adapter(x, bc) if self.bc_adapter else bc, group=self.tp_group
        )
        bc = convolved(bc, self.bc_conv, self.bc_conv_bias, batch, self.fuse)
        b, c = bc[:, :, None].expand(-1, -1, self.groups, -1).chunk(2, -1)

        x, gate, dt = project(self.projections, x).split(self.widths, dim=-1)
        x = convolved(x, self.x_conv, self.x_conv_bias, batch, self.fuse).unflatten(-1, (len(self.A_log), -1))
        step_size = F.softplus(dt.float() + self.dt_bias)
        out = recur([c, b, x, -self.A_log.float().exp() * step_size, step_size], batch, self.backend)
        out = torch.addcmul(out, x, self.D.to(x.dtype)[:, None])
        gate = recomputable(Recompute.ELEMENTWISE, F.silu, gate)
        out = recomputable(Recompute.ELEMENTWISE, torch.mul, out.flatten(2), gate)
        return self.output(recomputable(Recompute.ELEMENTWISE, self.norm, out))[0], {}
