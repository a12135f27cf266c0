"""A norm over all heads, under tensor parallelism."""

import torch
from torch import Tensor, nn
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.utils import set_weight_attrs


class NormAcrossHeads(nn.Module):
    """It takes this rank's `heads`, side by side. Ranks may share KV heads."""

    def __init__(self, heads: int, size: int, eps: float, zero_centered: bool) -> None:
        super().__init__()
        self.eps, self.offset = eps, float(zero_centered)
        self.ranks = get_tensor_model_parallel_world_size()
        self.weight = nn.Parameter(torch.empty(heads, size))
        set_weight_attrs(self.weight, {"weight_loader": self._load})

    def _load(self, param: Tensor, whole: Tensor) -> None:
        by_head = whole.view(-1, param.shape[1])
        first = get_tensor_model_parallel_rank() * len(by_head) // self.ranks
        param.data.copy_(by_head[first : first + len(param)])

    def forward(self, x: Tensor) -> Tensor:
        variance = x.float().square().mean(-1, keepdim=True)
        if self.ranks > 1:
            variance = tensor_model_parallel_all_reduce(variance) / self.ranks
        return (x * (variance + self.eps).rsqrt() * (self.weight.flatten().float() + self.offset)).to(x.dtype)
