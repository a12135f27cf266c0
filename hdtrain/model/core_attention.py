"""The kernel call of one layer. A module of its own, so that a hook can read its Q, K and V."""

from torch import Tensor, nn

from hdkernels import Documents, stream_attention
from hdtrain.method.plan import LayerPlan
from hdtrain.model.parts import Parts


class CoreAttention(nn.Module):
    def __init__(self, parts: Parts, plan: LayerPlan) -> None:
        super().__init__()
        self.plan = plan

    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        return stream_attention(q, k, v, documents, cross_stream=self.plan.cross_stream, window=self.plan.window)
