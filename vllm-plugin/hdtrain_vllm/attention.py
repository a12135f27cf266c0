"""Grouped-query attention, on vLLM's parallel linears."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.utils import set_weight_attrs

from hdtrain_vllm.norms import NormAcrossHeads, make_norm
from hdtrain_vllm.paged import PagedAttention
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig

Rotate = Callable[[Tensor, str | None, str], Tensor]


class Attention(nn.Module):
    """Queries come from x, and keys and values from `source`. Both are [tokens, streams, hidden]."""

    def __init__(self, config: HiddenDecodingConfig, layer: int, prefix: str) -> None:
        super().__init__()
        hidden, heads, size, bias = config.hidden_size, config.num_attention_heads, config.head_dim, config.qkv_bias
        streams, intra = config.hd_key_streams[layer], config.scale_seq_attn_per_suffix_layerwise[layer]
        self.head_dim, self.rotation = size, (config.rope_of(layer), config.hd_positions[layer])

        def column(name: str, width: int) -> nn.Module:
            return ColumnParallelLinear(hidden, width, bias, prefix=f"{prefix}.{name}", return_bias=False)

        # One matmul makes Q, K and V wherever they come from the same rows.
        joined = layer not in config.kv_mirror_layers and config.hd_query_streams[layer] == streams
        self.q_proj = None if joined else column("q_proj", heads * size)
        all_heads = (heads if joined else 0, config.num_key_value_heads)
        self.qkv_proj = QKVParallelLinear(
            hidden, size, *all_heads, bias, prefix=f"{prefix}.qkv_proj", return_bias=False
        )
        self.o_proj = RowParallelLinear(
            heads * size, hidden, config.output_bias, prefix=f"{prefix}.o_proj", return_bias=False
        )
        gate_width = heads * size if config.elementwise_gate else heads
        self.gate_proj = column("gate_proj", gate_width) if config.output_gate else None

        own_heads, own_kv_heads = heads // get_tensor_model_parallel_world_size(), self.qkv_proj.num_kv_heads
        self.split = [self.qkv_proj.num_heads, own_kv_heads, own_kv_heads]
        self.q_norm = _head_norm(config, own_heads, config.q_norm)
        self.k_norm = _head_norm(config, own_kv_heads, config.k_norm)
        self.sinks = _sinks(own_heads, streams if intra else 1) if config.attention_sinks else None
        self.paged = PagedAttention(
            heads=own_heads,
            kv_heads=own_kv_heads,
            head_dim=size,
            scale=config.attention_scale or size**-0.5,
            streams=streams,
            intra=intra,
            window=config.hd_windows[layer],
            sinks=self.sinks,
            prefix=f"{prefix}.attn",
        )

    def forward(self, x: Tensor, source: Tensor, rotate: Rotate) -> Tensor:
        q, k, v = self._heads(self.qkv_proj, source).split(self.split, 2)
        if self.q_proj is not None:
            q = self._heads(self.q_proj, x)
        out = self.paged(rotate(self.q_norm(q), *self.rotation), rotate(self.k_norm(k), *self.rotation), v)
        if self.gate_proj is not None:
            out = out * self.gate_proj(x.flatten(0, 1)).sigmoid().view(*out.shape[:3], -1)
        return self.o_proj(out.reshape(x.shape[0] * x.shape[1], -1)).view(x.shape)

    def _heads(self, linear: nn.Module, x: Tensor) -> Tensor:
        return linear(x.flatten(0, 1)).view(*x.shape[:2], -1, self.head_dim)


def _head_norm(config: HiddenDecodingConfig, heads: int, present: bool) -> nn.Module:
    if present and config.qk_norm_across_heads:
        return NormAcrossHeads(config, heads)
    return make_norm(config, config.head_dim, present)


def _sinks(heads: int, copies: int) -> nn.Parameter:
    """This rank's, once for each stream that stands among the heads."""

    def load(parameter: Tensor, whole: Tensor) -> None:
        parameter.data.copy_(whole.view(-1, heads)[get_tensor_model_parallel_rank()].repeat(copies))

    sinks = nn.Parameter(torch.empty(copies * heads), requires_grad=False)
    set_weight_attrs(sinks, {"weight_loader": load})
    return sinks
