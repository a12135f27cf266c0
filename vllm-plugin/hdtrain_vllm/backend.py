"""An attention backend for what vLLM's own cannot do with streams: shared K and V, and latents.

It can attend to earlier tokens alone, and give the log-sum-exp, so that a token's own rows can join the softmax.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention import attention as attention_ops
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)

from hdtrain_vllm import kernels


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, spec: Any, layers: list[str], config: VllmConfig, device: torch.device) -> None:
        super().__init__(spec, layers, config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> kernels.Batch:
        given = common_attn_metadata
        return kernels.Batch(
            starts=given.query_start_loc,
            lengths=given.seq_lens,
            block_table=given.block_table_tensor,
            slots=given.slot_mapping,
            tokens=given.num_actual_tokens,
            longest_query=given.max_query_len,
            longest=given.max_seq_len,
        )

    def use_cascade_attention(self, *unused: Any, **also_unused: Any) -> bool:
        return False


class _Impl(AttentionImpl):
    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *unused: Any) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads

    def forward(
        self,
        layer: "CachedAttention",
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: kernels.Batch | None,
        output: Tensor,
        **unused: Any,
    ) -> Tensor:
        """`key` and `value` are the halves of a row. A further column in `output` asks for the log-sum-exp."""
        batch, cache = attn_metadata, kv_cache
        if batch is None:  # vLLM measures memory
            return output.zero_()
        cache, tokens = cache.transpose(1, 2), batch.tokens
        if batch.slots is not None and cache.is_cpu:
            cache[kernels.places(batch, cache.shape[1])] = torch.cat([key, value], -1)[:tokens]
        elif batch.slots is not None:
            scales = layer._k_scale, layer._v_scale
            _custom_ops.reshape_and_cache_flash(key, value, *cache.chunk(2, -1), batch.slots[:tokens], "auto", *scales)
        out, lse = output[:tokens, :, : layer.value_dim], None
        if output.shape[-1] > layer.value_dim:
            if layer.window == 1:
                return output.fill_(-torch.inf)
            lse = output[:tokens, :, -1]
        is_wide = layer.is_latent or self.head_size > kernels.WIDEST_FLASH_HEAD
        kernel: Any = kernels.on_cpu if cache.is_cpu else kernels.triton_wide if is_wide else kernels.flash
        kernel(query[:tokens], cache, batch, layer.window, self.scale, out, lse)
        return output


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]


class CachedAttention(Attention):
    """With a `rank`, the cache holds latents, whose first so many dimensions are V."""

    def __init__(
        self, heads: int, kv_heads: int, size: int, scale: float, window: int | None, rank: int | None, prefix: str
    ) -> None:
        super().__init__(
            heads,
            size,
            scale,
            kv_heads,
            cache_config=get_current_vllm_config().cache_config,
            per_layer_sliding_window=window,
            prefix=prefix,
            attn_backend=_Backend,
            head_size_v=0 if rank else size,
        )
        self.is_latent, self.value_dim, self.window = bool(rank), rank or size, window
        self.sliding_window = window and max(window, 2)  # for the cache: at 1, vLLM would keep no prefix

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Plain causal attention. All are [tokens, heads, ·], and it keeps k and v."""
        return self._attend(q, k, v, q.new_empty((*q.shape[:2], self.value_dim)))

    def to_earlier_tokens(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, in float32."""
        result = self._attend(q, k, v, q.new_empty((*q.shape[:2], self.value_dim + 1), dtype=torch.float32))
        # Kernels differ in what they give a token that sees nothing.
        out, lse = result.split([self.value_dim, 1], -1)
        return out.nan_to_num(0, 0, 0), lse.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, result: Tensor) -> Tensor:
        q, k, v = (x.contiguous() for x in (q, *(k.chunk(2, -1) if self.is_latent else (k, v))))
        if current_platform.opaque_attention_op():
            name = attention_ops._encode_layer_name(self.layer_name)
            torch.ops.vllm.unified_attention_with_output(q, k, v, result, name)
        else:
            attention_ops.unified_attention_with_output(q, k, v, result, self.layer_name)
        return result
