"""The modules of `Builder` from Transformer Engine, through Megatron's wrappers."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import fp8_utils
from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from torch import Tensor, nn

from hdkernels.activations import Activation
from hdkernels.grouped import Groups, has_grouped_kernel
from hdtrain.config.lora import NO_LORA, LoRAConfig
from hdtrain.distributed import world
from hdtrain.distributed.settings import FP8_MULTIPLE, Execution
from hdtrain.distributed.versions import grouped_linears
from hdtrain.method.plan import Plan
from hdtrain.model.activation import ActivateWeighted
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.recompute import recomputable, with_recipe
from hdtrain.model.rope import Rope
from hdtrain.spec.recompute import Recompute


class FusedRope(Rope):
    """The kernel takes an angle table with a line for each position. Ours has one for each row, so any will do."""

    def rotate(self, x: Tensor, batch: Batch, rule: str) -> Tensor:
        # It cannot scale as YaRN does, and its offsets have 32 bits.
        if self.amplitude != 1 or max(len(x) * x.stride(0), x.numel()) >= 2**31:
            return super().rotate(x, batch, rule)
        key = self.name, f"{rule} angles", x.shape[1]
        if key not in batch.rotations:
            angles = self.angles(batch, rule, x.shape[1]).flatten(0, 1)[:, None]
            batch.rotations[key] = (torch.cat([angles, angles], dim=-1),)
        (table,) = batch.rotations[key]
        # [positions, rows at each, heads, d]
        return te.fused_apply_rotary_pos_emb(x.reshape(len(table), -1, *x.shape[2:]), table).view(x.shape)


class TEBuilder(Builder):
    column_type, row_type, rope_type = te.TEColumnParallelLinear, te.TERowParallelLinear, FusedRope

    def __init__(self, plan: Plan, execution: Execution, lora: LoRAConfig = NO_LORA) -> None:
        super().__init__(plan, execution, lora)
        # Recomputing an earlier model marks Megatron's empty tracker as seeded, and a new linear would then fail on it.
        get_cuda_rng_tracker().reset()

    def norm(self, key: str, eps: float | None = None) -> nn.Module:
        if self.has_float32_gain(key) or self.specs[key].split is not None:
            return super().norm(key, eps)
        norm = te.TENorm(self.config, self.specs[key].shape[0], eps or self.model.norm_eps)
        self.place(norm.weight, key)
        return norm

    def experts(self, count: int, with_adapters: bool = False) -> Any:
        """Transformer Engine needs each expert's row count on the host, and launches its matmuls for each chunk."""
        model, execution, shape = self.model, self.execution, (count, self.model.hidden, self.expert_width)
        able = model.activation == "silu" and not model.moe.linear_bias and not with_adapters
        wanted = execution.transformer_engine == "on" or execution.fp8
        if able and (wanted or not has_grouped_kernel(world.device(), execution.dtype, shape)):
            return TEExperts(count, self.config, execution.fuse)
        return super().experts(count)

    def _linear(self, kind: Any, keys: Sequence[str], outputs: int, **options: bool) -> nn.Module:
        """An output gate's few columns can leave a width that FP8 does not take. That matmul stays in bf16."""
        linear: Any = super()._linear(kind, keys, outputs, **options)
        fits = not any(size % FP8_MULTIPLE for size in linear.weight.shape)
        return _InFp8(self.config, linear) if self.config.fp8 and fits else linear


class _InFp8(nn.Module):
    def __init__(self, config: Any, linear: nn.Module) -> None:
        super().__init__()
        self.config, self.linear = config, linear

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        with fp8_utils.get_fp8_context(self.config):
            return self.linear(x)


class TEExperts(nn.Module):
    """As `Experts`. It calls the two linears itself, so that what lies between them can be recomputed."""

    def __init__(self, count: int, config: Any, fuse: bool) -> None:
        super().__init__()
        self.count, self.config, self.fuse = count, config, fuse
        linears = grouped_linears(te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear)
        self.mlp = TEGroupedMLP(count, config, linears, pg_collection=get_default_pg_collection())

    def forward(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        # In FP8, 2.9's backward pass drops the transposed weights that it needs if the last call had no gradients.
        again = torch.enable_grad()(self._inner)
        inner = with_recipe(Recompute.GATE_UP, self._inner(rows, groups.sizes), again, rows, groups.sizes)
        weights, padded_sizes = self._padded(weights, groups.sizes)
        hidden = recomputable(Recompute.ELEMENTWISE, ActivateWeighted.apply, inner, weights, Activation(), self.fuse)
        with fp8_utils.get_fp8_context(self.config):
            out = self.mlp.linear_fc2(hidden, padded_sizes)[0]
            return self.mlp.quantization_unpadding(out, groups.sizes) if self.config.fp8 else out

    def _inner(self, rows: Tensor, sizes: list[int]) -> Tensor:
        with fp8_utils.get_fp8_context(self.config):
            return self.mlp.linear_fc1(*self._padded(rows, sizes))[0]

    def _padded(self, rows: Tensor, sizes: list[int]) -> tuple[Tensor, list[int]]:
        with fp8_utils.get_fp8_context(self.config):
            return self.mlp.quantization_padding(rows, sizes) if self.config.fp8 else (rows, sizes)

    def matrices(self) -> list[tuple[Tensor, Tensor]]:
        first, second = self.mlp.linear_fc1, self.mlp.linear_fc2
        return [(getattr(first, f"weight{at}"), getattr(second, f"weight{at}")) for at in range(self.count)]
