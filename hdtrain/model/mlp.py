"""The dense MLP and the mixture of experts, with their weights placed."""

from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.distributed import world
from hdtrain.distributed.placement import place
from hdtrain.method.plan import LayerPlan
from hdtrain.model.activation import Activate, activation_of
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.lora import AdaptedExperts, Factors
from hdtrain.model.moe.dispatch import Dispatcher
from hdtrain.model.moe.router import Router
from hdtrain.model.recompute import recomputable
from hdtrain.spec.lora import A, B
from hdtrain.spec.recompute import Recompute


class DenseMLP(nn.Module):
    def __init__(self, builder: Builder, prefix: str) -> None:
        super().__init__()
        self.activation, self.fuse = activation_of(builder.model), builder.execution.fuse
        self.gate_up = builder.column_linear([prefix + "gate", prefix + "up"])
        self.down = builder.row_linear(prefix + "down")

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        inner = recomputable(Recompute.GATE_UP, lambda x: self.gate_up(x)[0], x)
        return self.down(recomputable(Recompute.ELEMENTWISE, Activate.apply, inner, self.activation, self.fuse))[0]


class MixtureOfExperts(nn.Module):
    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        prefix, moe = f"layers.{plan.index}.", builder.model.moe
        # In the order of use, which is the order in which DDP gathers their weights.
        self.down_biases = builder.optional_parameter(prefix + "down_biases")
        self.shared_gate = builder.optional_parameter(prefix + "shared_gate")
        self.router = Router(builder, plan)
        self.dispatcher = Dispatcher(builder.model, builder.execution)
        self.experts = _placed_experts(builder, [f"{prefix}experts.{at}." for at in self.dispatcher.local_experts])
        self.shared = DenseMLP(builder, prefix + "shared.") if moe.shared_hidden else None

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        weights, choices = self.router(x, batch)
        routed = self.dispatcher.start(x.flatten(0, 1), weights, choices, self.experts)
        gate = None if self.shared_gate is None else F.linear(x, self.shared_gate).sigmoid()
        shared = None if self.shared is None else self.shared(x, batch)
        out = routed().view_as(x)
        if self.down_biases is not None:
            biases = self.down_biases.view(-1, x.shape[-1]).to(x.dtype)
            by_expert = x.new_zeros(len(weights), len(biases)).scatter(1, choices, weights.to(x.dtype))
            out = out + (by_expert @ biases).view_as(x)
        if shared is None:
            return out
        return out + shared if gate is None else out.addcmul(gate, shared)


class ExpertsWithOwnNorms(MixtureOfExperts):
    """The layer's norm serves the shared MLP alone."""

    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__(builder, plan)
        prefix = f"layers.{plan.index}."
        self.scales = builder.parameter(prefix + "router_scales")
        self.router_norm, self.norm = builder.norm(prefix + "router_norm"), builder.norm(prefix + "mlp_norm_of_experts")
        self.post_norm = builder.norm(prefix + "mlp_post_norm_of_experts")
        self.shared_post_norm = builder.norm(prefix + "mlp_post_norm_of_shared")

    def forward(self, x: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        assert self.shared is not None
        weights, choices = self.router(self.router_norm(residual) * x.shape[-1] ** -0.5, batch)
        weights = weights * self.scales.float().expand(len(choices), -1).gather(1, choices)
        rows = recomputable(Recompute.ELEMENTWISE, self.norm, residual).flatten(0, 1)
        routed = self.dispatcher.start(rows, weights, choices, self.experts)
        shared = self.shared(x, batch)
        return self.post_norm(routed().view_as(x)) + self.shared_post_norm(shared)


def feed_forward(builder: Builder, plan: LayerPlan) -> nn.Module:
    """It takes the normalised input, the batch, and the input before that norm."""
    if not plan.moe:
        return DenseMLP(builder, f"layers.{plan.index}.mlp.")
    return (ExpertsWithOwnNorms if builder.model.moe.own_norms else MixtureOfExperts)(builder, plan)


def _placed_experts(builder: Builder, prefixes: list[str]) -> nn.Module:
    factors = [_expert_factors(builder, prefixes, names) for names in (["gate", "up"], ["down"])]
    experts = builder.experts(len(prefixes), with_adapters=any(factors))
    matrices = experts.matrices()
    share = len(prefixes) // len(matrices)
    for at, (gate_up, down) in enumerate(matrices):
        held = prefixes[at * share : (at + 1) * share]
        _place_experts(builder, gate_up, held, ["gate", "up"])
        _place_experts(builder, down, held, ["down"])
    if builder.model.moe.linear_bias:
        _place_experts(builder, experts.gate_up_bias, prefixes, ["gate_bias", "up_bias"])
    group = parallel_state.get_expert_tensor_parallel_group()
    return AdaptedExperts(experts, factors[0], factors[1], group) if any(factors) else experts


def _expert_factors(builder: Builder, prefixes: list[str], names: list[str]) -> Factors | None:
    group, first = parallel_state.get_expert_tensor_parallel_group(), prefixes[0]
    adapted = [builder.is_adapted(first + name) for name in names]
    if not any(adapted):
        return None

    def stacked(factor: str) -> nn.Parameter:
        own = [name + factor for name in compress(names, adapted)]
        rows, columns = builder.slice_of(first + own[0], group).size
        empty = torch.empty(len(prefixes), len(own) * rows, columns, dtype=builder.dtype, device=world.device())
        _place_experts(builder, parameter := nn.Parameter(empty), prefixes, own)
        return parameter

    heights = [builder.slice_of(first + name, group).size[0] for name in names]
    return Factors(stacked(A), stacked(B), heights, adapted, builder.lora.scale)


def _place_experts(builder: Builder, weight: Any, prefixes: list[str], names: list[str]) -> None:
    group, parallel = parallel_state.get_expert_tensor_parallel_group(), builder.execution.parallel
    slices = [builder.slice_of(prefix + name, group) for prefix in prefixes for name in names]
    spec = builder.specs[slices[0].key]
    place(weight, slices, split=spec.split is not None, tp_rank=group.rank(), is_linear=spec.is_linear)
    weight.sequence_parallel = False  # Megatron would sum the gradients of copies over the dense layers' group
    # False sums the gradient over the experts' own data-parallel group. Megatron forgets it when ep is 1.
    weight.allreduce = parallel.ep == 1 and parallel.expert_tp == parallel.tp
