"""Megatron's dense MLP and MoE layer, with their weights placed."""

from megatron.core import parallel_state
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor, nn

from hdtrain.engine.versions import builder
from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.parts import Parts
from hdtrain.model.placement import block, place
from hdtrain.model.router import Router


def _linears(parts: Parts) -> MLPSubmodules:
    return MLPSubmodules(linear_fc1=parts.column_type, linear_fc2=parts.row_type)


def _place_mlp(parts: Parts, mlp: MLP, prefix: str) -> None:
    parts.split(mlp.linear_fc1.weight, [prefix + "gate", prefix + "up"], dim=0)
    parts.split(mlp.linear_fc2.weight, [prefix + "down"], dim=1)


def _place_experts(parts: Parts, weight: Tensor, keys: list[str], dim: int) -> None:
    group, parallel = parallel_state.get_expert_tensor_parallel_group(), parts.execution.parallel
    blocks = [block(key, parts.shapes[key], dim, group.rank(), group.size()) for key in keys]
    # `split` even without expert TP: else the clipping norm takes experts on TP ranks above 0 for copies.
    place(weight, blocks, split=True, tp_rank=group.rank())
    # False sums the gradient over the experts' own data-parallel group. Megatron forgets it when ep is 1.
    weight.allreduce = parallel.ep == 1 and parallel.expert_tp == parallel.tp  # type: ignore[attr-defined]


class DenseMLP(nn.Module):
    def __init__(self, parts: Parts, plan: LayerPlan) -> None:
        super().__init__()
        self.precision = parts.product_precision
        self.mlp = MLP(parts.config, _linears(parts), ffn_hidden_size=parts.model.ffn_hidden, tp_group=parts.tp_group)
        _place_mlp(parts, self.mlp, f"layers.{plan.index}.mlp.")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        with self.precision():
            return self.mlp(x)[0]


class MixtureOfExperts(nn.Module):
    def __init__(self, parts: Parts, plan: LayerPlan) -> None:
        super().__init__()
        prefix, self.precision = f"layers.{plan.index}.", parts.product_precision
        submodules = MoESubmodules(
            experts=parts.experts(),
            shared_experts=builder(SharedExpertMLP, submodules=_linears(parts)),
            router=lambda **unused: Router(parts, plan),
        )
        self.moe = MoELayer(parts.config, submodules, layer_number=plan.index + 1)
        local = [f"{prefix}experts.{index}." for index in self.moe.local_expert_indices]
        for names, gate_up, down in parts.expert_weights(self.moe.experts, local):
            _place_experts(parts, gate_up, [name + part for name in names for part in ("gate", "up")], dim=0)
            _place_experts(parts, down, [name + "down" for name in names], dim=1)
        if self.moe.shared_experts is not None:
            _place_mlp(parts, self.moe.shared_experts, prefix + "shared.")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        self.moe.router.batch = batch
        with self.precision():
            return self.moe(x)[0]
