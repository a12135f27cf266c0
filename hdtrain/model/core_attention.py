"""The kernel call of one layer. A module of its own, so that a hook can read its Q, K and V."""

from typing import Any

from torch import Tensor, nn

from hdkernels import Documents, available_backends, stream_attention
from hdkernels.shared import shared_kv_attention
from hdtrain.engine import world
from hdtrain.engine.libraries import check_attention
from hdtrain.engine.settings import Execution
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.model.parts import Parts


def is_staircase(layer: LayerPlan) -> bool:
    return layer.cross_stream and layer.query_streams < layer.key_streams


def choose_backend(plan: Plan, layer: LayerPlan, execution: Execution) -> tuple[str, Any]:
    """The backend named by train.attention, or else the fastest. `te` leaves to that the layers that need an LSE."""
    check_attention(execution.attention, world.device(), execution.dtype, plan.model.head_dim)
    needs_lse = is_staircase(layer) or layer.shared_kv
    able = available_backends(world.device(), execution.dtype, plan.model.head_dim, needs_lse=needs_lse)
    name = execution.attention if execution.attention in able else next(iter(able))
    return name, able[name]


class CoreAttention(nn.Module):
    def __init__(self, parts: Parts, plan: LayerPlan) -> None:
        super().__init__()
        self.plan = plan
        _, self.backend = choose_backend(parts.plan, plan, parts.execution)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        plan = self.plan
        attend = shared_kv_attention if plan.shared_kv else stream_attention
        return attend(q, k, v, documents, cross_stream=plan.cross_stream, window=plan.window, backend=self.backend)
