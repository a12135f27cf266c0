"""The model with recurrent layers, which vLLM must know of before it builds it."""

from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFuncCalculator,
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

from hdtrain_vllm.limits import config_of
from hdtrain_vllm.model import HiddenDecodingForCausalLM

if current_platform.is_cpu():
    from vllm.v1.worker import cpu_model_runner

    # A page may have held a state, whose bytes are NaN as K and V. On a GPU vLLM clears the pages of all attention
    # layers; on a CPU it would pass over those with a window.
    cpu_model_runner.FullAttentionSpec = AttentionSpec


class HiddenDecodingHybridForCausalLM(HiddenDecodingForCausalLM, HasInnerState, IsHybrid):
    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        """Of one stream, as vLLM weighs it against the K and V of one stream."""
        config, ranks = config_of(vllm_config), vllm_config.parallel_config.tensor_parallel_size
        if "mamba" in config.hd_mixers:
            sizes = config.model.mamba
            width = sizes.heads * sizes.head_dim
            return MambaStateShapeCalculator.mamba2_state_shape(
                ranks, width, ranks, sizes.heads, sizes.head_dim, sizes.state_dim, sizes.conv_size
            )
        sizes = config.model.deltanet
        return MambaStateShapeCalculator.gated_delta_net_state_shape(
            ranks, sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim, sizes.conv_size
        )

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
        """This and the next are the same for both kinds."""
        cache = vllm_config.cache_config
        dtypes = vllm_config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
        return MambaStateDtypeCalculator.gated_delta_net_state_dtype(*dtypes)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()
