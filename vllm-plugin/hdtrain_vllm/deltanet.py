"""vLLM's gated DeltaNet, with the streams side by side like further heads."""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from hdtrain_vllm.shared.configuration import HiddenDecodingConfig


# compressed-tensors knows a linear by that word in its class's name.
class _LinearIntoHeads(MergedColumnParallelLinear):
    """[tokens, streams, hidden] → [tokens, each output in turn, with the heads of all streams]."""

    def __init__(self, hidden: int, widths: Sequence[int], prefix: str, quantization: Any = None) -> None:
        super().__init__(hidden, list(widths), bias=False, quant_config=quantization, prefix=prefix)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        parts = super().forward(x.flatten(0, 1))[0].split(self.output_partition_sizes, -1)
        return torch.cat([part.reshape(x.shape[0], -1) for part in parts], -1), None


class _LinearOutOfHeads(RowParallelLinear):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return super().forward(x.reshape(-1, self.input_size_per_partition))


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, config: HiddenDecodingConfig, prefix: str) -> None:
        hidden, sizes, mixers = config.hidden_size, config.model.deltanet, config.hd_mixers
        # vLLM wants states of one shape in all layers.
        streams = max(n for n, mixer in zip(config.hd_key_streams, mixers, strict=True) if mixer == "deltanet")
        side_by_side = SimpleNamespace(
            hidden_size=hidden,
            hidden_act="silu",
            rms_norm_eps=config.rms_norm_eps,
            linear_num_key_heads=streams * sizes.key_heads,
            linear_num_value_heads=streams * sizes.value_heads,
            linear_key_head_dim=sizes.key_dim,
            linear_value_head_dim=sizes.value_dim,
            linear_conv_kernel_dim=sizes.conv_size,
        )
        super().__init__(side_by_side, get_current_vllm_config(), prefix)
        self.streams, quantization = streams, get_current_vllm_config().quant_config
        keys, values = self.key_dim // streams, self.value_dim // streams
        self.in_proj_qkvz = _LinearIntoHeads(
            hidden, [keys, keys, values, values], f"{prefix}.in_proj_qkvz", quantization
        )
        self.in_proj_ba = _LinearIntoHeads(hidden, [sizes.value_heads] * 2, f"{prefix}.in_proj_ba")
        self.out_proj = _LinearOutOfHeads(
            values, hidden, bias=False, quant_config=quantization, prefix=f"{prefix}.out_proj"
        )
        self.conv1d.weight.weight_loader = self._load_convolution
        self.A_log.weight_loader = self.dt_bias.weight_loader = self._load_by_head

    def _load_by_head(self, param: Tensor, whole: Tensor) -> None:
        """This rank's heads, once for each stream."""
        param.data.copy_(torch.cat([whole.chunk(self.tp_size)[self.tp_rank]] * self.streams))

    def _load_convolution(self, param: Tensor, whole: Tensor, place: int) -> None:
        widths = [width // self.tp_size for width in (self.key_dim, self.key_dim, self.value_dim)]
        self._load_by_head(param.data.split(widths)[place], whole[:, None])

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        """vLLM has sized its pages for one stream."""
        spec = super().get_kv_cache_spec(vllm_config)
        return replace(spec, page_size_padded=spec.page_size_padded and spec.page_size_padded * self.streams)

    def forward(self, x: Tensor, *unused: Any) -> Tensor:
        padded = F.pad(x, (0, 0, self.streams - x.shape[1], 0)) if x.shape[1] < self.streams else x
        return super().forward(padded).view(padded.shape)[:, -x.shape[1] :]
