"""Gated DeltaNet. Each stream of each document has a convolution and a state of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.delta_rule import convolution_taps, convolve
from hdkernels.head_exchange import delta_rule_across_ranks
from hdkernels.stream_delta_rule import DeltaBackend, fla_unsupported_reason, in_fla, in_torch, stream_delta_rule
from hdtrain.engine import world
from hdtrain.engine.compiler import fused_if
from hdtrain.engine.settings import Execution
from hdtrain.method.plan import LayerPlan
from hdtrain.model.attention import KeysValues
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.model.builder import Builder


def choose_delta_backend(execution: Execution) -> tuple[str, DeltaBackend]:
    wanted = execution.attention != "torch" and "fla" not in execution.avoided_attention
    return ("fla", in_fla) if wanted and fla_unsupported_reason(world.device()) is None else ("torch", in_torch)


class GatedDeltaNet(nn.Module):
    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        prefix, self.sizes, self.fuse = f"layers.{plan.index}.deltanet.", builder.model.deltanet, builder.execution.fuse
        keys = [prefix + name for name in ("q", "k", "v", "output_gate", "beta", "dt")]
        self.widths = [builder.slice_of(key).size[0] for key in keys]
        self.conv = builder.parameter(*(f"{key}_conv" for key in keys[:3]))
        self.A_log, self.dt_bias = builder.parameter(prefix + "A_log"), builder.parameter(prefix + "dt_bias")
        self.projections = builder.column_linear(keys)
        _, self.backend = choose_delta_backend(builder.execution)
        self.norm = builder.norm(prefix + "norm")
        self.output = builder.row_linear(prefix + "o")

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """As `Attention.forward`. It has no keys and values."""
        sizes = self.sizes
        qkv, gate, beta, dt = self.projections(x)[0].split([len(self.conv), *self.widths[3:]], dim=-1)
        q, k, v = self._convolved(qkv, batch).split(self.widths[:3], dim=-1)
        q, k, v = q.unflatten(-1, (-1, sizes.key_dim)), k.unflatten(-1, (-1, sizes.key_dim)), self._value_heads(v)
        log_decay = -self.A_log.float().exp() * F.softplus(dt.float() + self.dt_bias)
        inputs = q, k, v, log_decay, beta.sigmoid()
        if isinstance(batch, ContextBatch):
            out = delta_rule_across_ranks(inputs, batch.shard, self.backend)
        else:
            out = stream_delta_rule(*inputs, batch.documents, self.backend)
        return self.output(self.norm(out).flatten(2) * F.silu(gate))[0], {}

    def _convolved(self, x: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, ContextBatch):
            return _Convolution.apply(x, self.conv, batch.positions, self.fuse)
        halo = batch.shard.exchange(self.sizes.conv_size)
        out = _Convolution.apply(halo(x), self.conv, halo.documents.keys.positions, self.fuse)
        return out[halo.own_keys]

    def _value_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.sizes.value_dim))


def _taps(x: Tensor, size: int, positions: Tensor) -> list[Tensor]:
    return convolution_taps(F.pad(x, (0, 0, 0, 0, size - 1, 0)), size, positions[:, 0])


def _convolution(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    return F.silu(convolve(_taps(x, weight.shape[-1], positions), weight)).to(x.dtype)


def _convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None]:
    size = weight.shape[-1]
    taps = _taps(x, size, positions)
    grad = torch.ops.aten.silu_backward(grad.float(), convolve(taps, weight))
    dweight = torch.stack([(grad * tap).sum((0, 1)) for tap in taps], dim=-1).to(weight.dtype) if trains else None
    # The token `back` places later read this one, if that lies within its document.
    later = [F.pad(grad * (positions[..., None] >= back), (0, 0, 0, 0, 0, back))[back:] for back in range(size)]
    return convolve(later[::-1], weight).to(x.dtype), dweight


class _Convolution(torch.autograd.Function):
    """Causal, on each channel of [tokens, streams, channels], and then SiLU. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor, fuse: bool) -> Tensor:
        arguments = x, weight[None], positions[:, None]  # so that the compiler knows which sizes count rows
        ctx.save_for_backward(*arguments)
        ctx.fuse = fuse
        return fused_if(fuse, _convolution)(*arguments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, positions), backward = ctx.saved_tensors, fused_if(ctx.fuse, _convolution_backward)
        return *backward(grad.contiguous(), x, weight, positions, ctx.needs_input_grad[1]), None, None
