"""The norms of a layer."""

import torch
from torch import Tensor, nn
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.utils import set_weight_attrs

from hdtrain_vllm.shared.configuration import HiddenDecodingConfig


def make_norm(config: HiddenDecodingConfig, width: int, present: bool = True) -> nn.Module:
    kind = GemmaRMSNorm if config.zero_centered_norms else RMSNorm
    return kind(width, config.rms_norm_eps) if present else nn.Identity()


class NormAcrossHeads(nn.Module):
    """Of [tokens, streams, this rank's heads, head_dim], over the heads of all ranks. Ranks may share KV heads."""

    def __init__(self, config: HiddenDecodingConfig, heads: int) -> None:
        super().__init__()
        self.eps, self.offset = config.rms_norm_eps, float(config.zero_centered_norms)
        self.ranks = get_tensor_model_parallel_world_size()
        self.weight = nn.Parameter(torch.empty(heads, config.head_dim))
        set_weight_attrs(self.weight, {"weight_loader": self._load})

    def _load(self, parameter: Tensor, whole: Tensor) -> None:
        by_head = whole.view(-1, parameter.shape[1])
        first = get_tensor_model_parallel_rank() * len(by_head) // self.ranks
        parameter.data.copy_(by_head[first : first + len(parameter)])

    def forward(self, x: Tensor) -> Tensor:
        variance = x.float().square().mean((-2, -1), keepdim=True)
        if self.ranks > 1:
            variance = tensor_model_parallel_all_reduce(variance) / self.ranks
        return (x * (variance + self.eps).rsqrt() * (self.weight.float() + self.offset)).to(x.dtype)
