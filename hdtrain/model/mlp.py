"""The dense MLP and the mixture of experts, with their weights placed."""

from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.engine import world
from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.dispatch import Dispatcher
from hdtrain.model.parts import Parts
from hdtrain.model.placement import block, place
from hdtrain.model.router import Router
from hdtrain.model.swiglu import SwiGLU


class DenseMLP(nn.Module):
    def __init__(self, parts: Parts, prefix: str) -> None:
        super().__init__()
        self.fuse = parts.execution.fuse
        self.gate_up = parts.column_linear([prefix + "gate", prefix + "up"], bias=False)
        self.down = parts.row_linear(prefix + "down", bias=False)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(SwiGLU.apply(self.gate_up(x)[0], self.fuse))[0]


class MixtureOfExperts(nn.Module):
    def __init__(self, parts: Parts, plan: LayerPlan) -> None:
        super().__init__()
        prefix, moe = f"layers.{plan.index}.", parts.model.moe
        # In the order of use, which is the order in which DDP gathers their weights.
        self.router = Router(parts, plan)
        self.dispatcher = Dispatcher(moe.experts, world.device(), parts.execution.fuse)
        self.experts = parts.experts(len(self.dispatcher.local_experts))
        self.shared = DenseMLP(parts, prefix + "shared.") if moe.shared_hidden else None

        names, matrices = [f"{prefix}experts.{at}." for at in self.dispatcher.local_experts], self.experts.matrices()
        share = len(names) // len(matrices)
        for at, (gate_up, down) in enumerate(matrices):
            held = names[at * share : (at + 1) * share]
            _place_experts(parts, gate_up, [name + part for name in held for part in ("gate", "up")], dim=0)
            _place_experts(parts, down, [name + "down" for name in held], dim=1)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        weights, choices = self.router(x, batch)
        routed = self.dispatcher(x.flatten(0, 1), weights, choices, self.experts).view_as(x)
        return routed if self.shared is None else routed + self.shared(x, batch)


def _place_experts(parts: Parts, weight: Tensor, keys: list[str], dim: int) -> None:
    group, parallel = parallel_state.get_expert_tensor_parallel_group(), parts.execution.parallel
    blocks = [block(key, parts.shapes[key], dim, group.rank(), group.size()) for key in keys]
    # `split` even without expert TP: else the clipping norm takes experts on TP ranks above 0 for copies.
    place(weight, blocks, split=True, tp_rank=group.rank())
    # False sums the gradient over the experts' own data-parallel group. Megatron forgets it when ep is 1.
    weight.allreduce = parallel.ep == 1 and parallel.expert_tp == parallel.tp  # type: ignore[attr-defined]
