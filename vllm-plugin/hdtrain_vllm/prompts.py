"""With shared K and V a prompt needs stream 0 alone, and only a token whose logits are read needs them all.

vLLM does not tell a model whether a prompt's log-probabilities are wanted. It samples from a copy of each request's
last row, and scores a prompt from a view of the others. So those are made when such a view comes to the head.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.backends import set_model_tag
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context


@support_torch_compile
class _FirstStream(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.backbone.run(input_ids, positions, computed=1)


def _run(module: nn.Module, context: ForwardContext, input_ids: Tensor, positions: Tensor) -> Tensor:
    """Each pass counts the layers with experts from the start."""
    with override_forward_context(replace(context, moe_layer_index=0)):
        return module(input_ids, positions)


class CheapPrompts:
    """Called in the place of the backbone."""

    def __init__(self, backbone: Any, vllm_config: VllmConfig) -> None:
        self._backbone = backbone
        with set_model_tag("first_stream"):
            self._first_stream = _FirstStream(vllm_config=vllm_config, backbone=backbone)
        self._is_compiled = False
        self._unfinished: tuple[Tensor, Callable[[], Tensor]] | None = None

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        context, self._unfinished = get_forward_context(), None
        if context.cudagraph_runtime_mode != CUDAGraphMode.NONE:  # a graph was captured with all streams
            return self._backbone(input_ids, positions)
        if not self._is_compiled or context.attn_metadata is None:
            # vLLM warms up with its largest batch. A graph that was traced with one row would take no other number.
            self._is_compiled = True
            _run(self._first_stream, context, input_ids, positions)
            return self._backbone(input_ids, positions)
        batch, streams = next(iter(context.attn_metadata.values())), self._backbone.streams
        if batch.tokens + streams * len(batch.lengths) >= streams * batch.tokens:
            return self._backbone(input_ids, positions)

        hidden = _run(self._first_stream, context, input_ids, positions).fill_(torch.nan)
        last = batch.starts[1:].long() - 1
        of_last = {name: each.last_tokens() for name, each in context.attn_metadata.items()}
        hidden[last] = _run(self._backbone, replace(context, attn_metadata=of_last), input_ids[last], positions[last])
        self._unfinished = hidden, partial(_run, self._backbone, context, input_ids, positions)
        return hidden

    def finish(self, wanted: Tensor) -> None:
        """Fills in `wanted`, if it is a view of a result that lacks rows."""
        if self._unfinished is not None:
            hidden, all_rows = self._unfinished
            if wanted.untyped_storage().data_ptr() == hidden.untyped_storage().data_ptr():
                hidden.copy_(all_rows())
                self._unfinished = None
