"""Megatron's parallel linears and a norm, each told which blocks of the model it holds."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from hdtrain.engine import world
from hdtrain.engine.settings import Execution, transformer_config
from hdtrain.method.plan import Plan
from hdtrain.method.tensors import tensor_shapes
from hdtrain.model.experts import Experts
from hdtrain.model.fused_norms import FusedResidualNorm, FusedRotaryHeads
from hdtrain.model.norm import ResidualNorm, RMSNorm
from hdtrain.model.placement import block, place
from hdtrain.model.rope import Rope, RotaryHeads


class Parts:
    """Builds the pieces of one model in the current layout. `TEParts` builds the same from Transformer Engine."""

    column_type: Any = ColumnParallelLinear
    row_type: Any = RowParallelLinear

    def __init__(self, plan: Plan, execution: Execution) -> None:
        self.plan, self.model, self.execution = plan, plan.model, execution
        self.config = transformer_config(plan, execution)
        self.shapes = tensor_shapes(plan.model, plan.streams)
        self.tp_group = parallel_state.get_tensor_model_parallel_group()
        self.tp, self.tp_rank = self.tp_group.size(), self.tp_group.rank()

    def replicate(self, tensor: Tensor, key: str) -> None:
        place(tensor, [block(key, self.shapes[key])], split=False, tp_rank=self.tp_rank)

    def split(self, tensor: Tensor, keys: Sequence[str], dim: int) -> None:
        blocks = [block(key, self.shapes[key], dim, self.tp_rank, self.tp) for key in keys]
        place(tensor, blocks, split=True, tp_rank=self.tp_rank)

    def parameter(self, key: str) -> nn.Parameter:
        """One that every tensor-parallel rank holds whole."""
        parameter = nn.Parameter(torch.empty(self.shapes[key], dtype=self.execution.dtype, device=world.device()))
        self.replicate(parameter, key)
        return parameter

    def norm(self, key: str) -> nn.Module:
        return RMSNorm(self.parameter(key), self.model.norm_eps)

    def residual_norm(self, key: str) -> nn.Module:
        if self.execution.fuse:
            return FusedResidualNorm(self.parameter(key), self.model.norm_eps)
        return ResidualNorm(self.norm(key))

    def rotary_heads(self, norm_key: str, rope: Rope) -> nn.Module:
        """With the norm `norm_key`, if the model has that tensor."""
        has_norm = norm_key in self.shapes
        if self.execution.fuse:
            return FusedRotaryHeads(self.parameter(norm_key) if has_norm else None, self.model.norm_eps, rope)
        return RotaryHeads(self.norm(norm_key) if has_norm else nn.Identity(), rope)

    def rope(self) -> Rope:
        return Rope(self.model, self.plan.streams, world.device())

    def column_linear(self, keys: Sequence[str], bias: bool) -> nn.Module:
        """The projections `keys` as one product. A rank's output is its share of each, side by side."""
        linear = self.column_type(
            self.model.hidden,
            sum(self.shapes[key][0] for key in keys),
            config=self.config,
            init_method=self.config.init_method,
            bias=bias,
            gather_output=False,
            skip_bias_add=False,
            is_expert=False,
        )
        self.split(linear.weight, keys, dim=0)
        if bias:
            self.split(linear.bias, [f"{key}_bias" for key in keys], dim=0)
        return linear

    def row_linear(self, key: str, bias: bool) -> nn.Module:
        linear = self.row_type(
            self.shapes[key][1],
            self.model.hidden,
            config=self.config,
            init_method=self.config.init_method,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            is_expert=False,
        )
        self.split(linear.weight, [key], dim=1)
        if bias:
            self.replicate(linear.bias, f"{key}_bias")
        return linear

    def experts(self, count: int) -> Any:
        """A module like `Experts`, for this rank's `count`."""
        return Experts(count, self.model.hidden, self.expert_width, self.execution)

    @property
    def expert_width(self) -> int:
        return self.model.moe.hidden // self.execution.parallel.expert_tp


def final_streams(rows: Tensor, streams: int) -> Tensor:
    """[tokens, n, …] → [tokens, streams, …]. Ranks share out tokens, not streams, so this needs no communication."""
    return rows if rows.shape[1] == streams else rows[:, -streams:].contiguous()
