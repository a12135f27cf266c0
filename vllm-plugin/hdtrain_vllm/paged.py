"""Paged attention over streams. To vLLM's scheduler one position is one token, whatever n is."""

from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec, SlidingWindowSpec

# These read lengths and slots only from what `_with_rows` scales.
ROW_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN")


@cache
def _with_rows(backend: Any, rows: int) -> type:
    """`backend`, for a layer that has `rows` consecutive rows at each position."""

    class Builder(backend.get_builder_cls()):  # type: ignore[misc]
        supports_update_block_table = False  # another group's copy would keep pointing at our buffers, unfilled

        def __init__(self, spec: AttentionSpec, layers: list[str], config: VllmConfig, device: torch.device) -> None:
            in_rows = replace(spec, block_size=spec.block_size * rows, tokens_per_state=1)
            super().__init__(in_rows, layers, config, device)
            if getattr(self, "max_cudagraph_size", None):  # by which FlashAttention knows a batch for a CUDA graph
                self.max_cudagraph_size *= rows
            # A CUDA graph replays with the addresses that it captured.
            most = config.scheduler_config.max_num_batched_tokens + 1
            self._starts, self._lengths = (torch.zeros(most, dtype=torch.int32, device=device) for _ in range(2))

        def build(
            self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
        ) -> Any:
            tokens = common_attn_metadata
            starts, lengths, bound = tokens.query_start_loc, tokens.seq_lens, tokens.seq_lens_cpu_upper_bound
            in_rows = tokens.replace(
                query_start_loc=torch.mul(starts, rows, out=self._starts[: len(starts)]),
                query_start_loc_cpu=tokens.query_start_loc_cpu * rows,
                seq_lens=torch.mul(lengths, rows, out=self._lengths[: len(lengths)]),
                seq_lens_cpu_upper_bound=None if bound is None else bound * rows,
                num_actual_tokens=tokens.num_actual_tokens * rows,
                max_query_len=tokens.max_query_len * rows,
                max_seq_len=tokens.max_seq_len * rows,
            )
            return super().build(common_prefix_len * rows, in_rows, fast_build)

    class Impl(backend.get_impl_cls()):  # type: ignore[misc]
        def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
            # Padding has the slot -1, and keeps it.
            of_rows = (rows * slots[:, None] + torch.arange(rows, device=slots.device)).clamp_(min=-1)
            super().do_kv_cache_update(layer, key, value, kv_cache, of_rows.flatten())

    classes = {"get_builder_cls": staticmethod(lambda: Builder), "get_impl_cls": staticmethod(lambda: Impl)}
    return type(f"{backend.__name__}With{rows}Rows", (backend,), classes)


class _RowAttention(Attention):
    def __init__(self, rows: int, window: int | None, **options: Any) -> None:
        backend = get_attn_backend(
            options["head_size"],
            torch.get_default_dtype(),
            options["cache_config"].cache_dtype,
            has_sink="sinks" in options,
            has_sliding_window=window is not None,
        )
        if backend.get_name() not in ROW_BACKENDS:
            raise ValueError(
                f"hdtrain-vllm cannot attend across streams with {backend.get_name()}. "
                "Add --attention-backend FLASH_ATTN or --attention-backend TRITON_ATTN."
            )
        in_rows = window and window * rows
        super().__init__(attn_backend=_with_rows(backend, rows), per_layer_sliding_window=in_rows, **options)
        self.rows = rows

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> AttentionSpec:
        spec = replace(super().get_kv_cache_spec(vllm_config), tokens_per_state=Fraction(1, self.rows))
        if isinstance(spec, SlidingWindowSpec):
            # A token's first row sees the later rows of one token more.
            return replace(spec, sliding_window=spec.sliding_window // self.rows + 1)
        return spec


class PagedAttention(nn.Module):
    """Takes and gives [tokens, streams, heads, head_dim]. The cache holds the `streams` that have keys, and no more."""

    def __init__(
        self,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        streams: int,
        intra: bool,
        window: int | None,
        sinks: Tensor | None,
        prefix: str,
    ) -> None:
        super().__init__()
        side_by_side, self.rows = (streams, 1) if intra else (1, streams)
        # The CPU's kernels start at 32 dimensions, and go in steps of 16.
        self.padding = max(32 - head_dim, -head_dim % 16) if current_platform.is_cpu() else 0
        options = {
            "num_heads": side_by_side * heads,
            "num_kv_heads": side_by_side * kv_heads,
            "head_size": head_dim + self.padding,
            "scale": scale,
            "cache_config": get_current_vllm_config().cache_config,
            "prefix": prefix,
            **({} if sinks is None else {"sinks": sinks}),
        }
        if self.rows == 1:
            self.attn = Attention(per_layer_sliding_window=window, **options)
        else:
            self.attn = _RowAttention(self.rows, window, **options)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *unused: Any) -> Tensor:
        query_streams, head_dim = q.shape[1], q.shape[3]
        if query_streams < self.rows:  # the skip: the kernels take a query for every row
            q = F.pad(q, (0, 0, 0, 0, self.rows - query_streams, 0))
        if self.padding:
            q, k, v = (F.pad(x, (0, self.padding)) for x in (q, k, v))
        rows = q.shape[0] * self.rows
        out = self.attn(q.reshape(rows, -1), k.reshape(rows, -1), v.reshape(rows, -1)).view(q.shape)
        return out[:, -query_streams:, :, :head_dim] if query_streams < self.rows or self.padding else out
