"""vLLM's Mamba-2 kernels. Streams lie side by side, each as a group of heads with a B and a C of its own."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name

from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.mamba import StateSpaceWeights


class StateSpace(MambaMixer2):
    """It has no parameter of its own. What the kernels read is made of `weights` after every load."""

    def __init__(self, config: HiddenDecodingConfig, weights: Callable[[], StateSpaceWeights], prefix: str) -> None:
        sizes, engine = config.model.mamba, get_current_vllm_config()
        # vLLM wants states of one shape in all layers.
        streams = max(n for layer, n in enumerate(config.hd_key_streams) if config.is_recurrent(layer))
        super().__init__(
            hidden_size=1,
            ssm_state_size=sizes.state_dim,
            conv_kernel_size=sizes.conv_size,
            intermediate_size=streams * sizes.heads * sizes.head_dim,
            use_conv_bias=True,
            use_bias=False,
            n_groups=streams * get_tensor_model_parallel_world_size(),
            num_heads=streams * sizes.heads,
            head_dim=sizes.head_dim,
            model_config=engine.model_config,
            cache_config=engine.cache_config,
            prefix=prefix,
        )
        self.streams, self.weights = streams, weights
        plain = {name: getattr(self, name).data.float() for name in ("A", "D", "dt_bias")}
        plain |= {"conv_weights": self.conv_weights.clone(), "conv1d": SimpleNamespace(bias=self.conv1d.bias.data)}
        for name in ("in_proj", "out_proj", "norm", *plain):
            delattr(self, name)
            setattr(self, name, plain.get(name))

    def process_weights_after_loading(self, dtype: torch.dtype) -> None:
        """In place, for the CUDA graphs."""
        weights = self.weights()
        sources = [weights.convolutions, weights.biases, [-weights.A_log.exp()], [weights.dt_bias], [weights.D]]
        kept = [self.conv_weights, self.conv1d.bias, self.A, self.dt_bias, self.D]
        for target, parts in zip(kept, sources, strict=True):
            target.copy_(torch.cat([part for part in parts for _ in range(self.streams)]))

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        """vLLM has sized its pages for one stream."""
        spec = super().get_kv_cache_spec(vllm_config)
        if current_platform.is_cpu():  # its kernel there gives no state from within a prompt
            spec = replace(spec, num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None)
        return replace(spec, page_size_padded=spec.page_size_padded and spec.page_size_padded * self.streams)

    def forward(self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *unused: Any) -> Tensor:
        """All are [tokens, streams, ·]."""
        streams = x.shape[1]
        x, b, c, dt = (F.pad(each, (0, 0, self.streams - streams, 0)).flatten(1) for each in (x, b, c, dt))
        out = torch.empty_like(x)
        # It passes over the first part, where it expects the gate.
        torch.ops.vllm.mamba_mixer2(torch.cat([x, x, b, c, dt], -1), out, _encode_layer_name(self.prefix))
        return out.unflatten(1, (self.streams, -1))[:, -streams:]
