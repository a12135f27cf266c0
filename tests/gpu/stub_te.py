"""Transformer Engine in plain torch, so that Megatron's real wrappers and our use of them run on a CPU.

Each call is bound to the real library's signature. Any other name that Megatron imports is an empty class.
"""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels.sources import signature_in

state = SimpleNamespace(source=None, fp8=False, fp8_products=0, fused_accumulations=0, rotations=0)


def _arguments(file, name, *args, **kwargs):
    signature = signature_in(state.source / "transformer_engine/pytorch" / file, name)
    return SimpleNamespace(**signature.bind(*args, **kwargs).arguments)


def _in_fp8(tensor, dtype):
    scale = torch.finfo(dtype).max / tensor.float().abs().max().clamp(min=1e-30) if tensor.numel() else 1.0
    return (tensor.float() * scale).to(dtype).float() / scale


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fused):
        ctx.weight, ctx.fused, ctx.fp8 = weight, fused, state.fp8
        if state.fp8:
            assert not any(size % 16 for size in (x.shape[:-1].numel(), *weight.shape)), (x.shape, weight.shape)
            state.fp8_products += 1
        ctx.factors = [_in_fp8(t, torch.float8_e4m3fn) if state.fp8 else t.float() for t in (x, weight)]
        return F.linear(*ctx.factors).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), dtype = ctx.factors, grad.dtype
        grad = _in_fp8(grad, torch.float8_e5m2) if ctx.fp8 else grad.float()
        dweight = grad.flatten(0, -2).T @ x.flatten(0, -2)
        if ctx.fused:
            ctx.weight.main_grad += dweight
            ctx.weight.grad_added_to_main_grad, dweight = True, torch.full_like(dweight, torch.nan)
            state.fused_accumulations += 1
        return (grad @ weight).to(dtype), dweight.to(dtype), None


def _weight_shape(given):
    column, row = (given.tp_size if given.parallel_mode == mode else 1 for mode in ("column", "row"))
    return given.out_features // column, given.in_features // row


class Linear(nn.Module):
    save_original_input = False

    def __init__(self, **kwargs):
        super().__init__()
        given = self.given = _arguments("module/linear.py", "Linear.__init__", self, **kwargs)
        self.fuse_wgrad_accumulation, self.use_bias = given.fuse_wgrad_accumulation, given.bias
        self.weight = nn.Parameter(torch.empty(_weight_shape(given), dtype=given.params_dtype))
        self.bias = nn.Parameter(self.weight.new_empty(len(self.weight))) if given.bias else torch.empty(0)

    def forward(self, *args, **kwargs):
        from megatron.core.tensor_parallel import mappings

        call, given = _arguments("module/linear.py", "Linear.forward", self, *args, **kwargs), self.given
        assert call.is_first_microbatch is None, "it would keep a cast copy of the weight"
        assert given.sequence_parallel == (given.tp_size > 1)
        x = call.inp
        if given.parallel_mode == "column":
            x = mappings.gather_from_sequence_parallel_region(x, group=given.tp_group)
        y = _Product.apply(x, self.weight, self.fuse_wgrad_accumulation)
        if given.parallel_mode == "row":
            y = mappings.reduce_scatter_to_sequence_parallel_region(y, group=given.tp_group)
        return y + self.bias if given.bias else y


class GroupedLinear(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        given = _arguments("module/grouped_linear.py", "GroupedLinear.__init__", self, **kwargs)
        assert given.tp_size == 1 and not given.bias
        self.fuse_wgrad_accumulation, self.use_bias = given.fuse_wgrad_accumulation, False
        self.num_gemms = given.num_gemms
        for at in range(given.num_gemms):
            setattr(self, f"weight{at}", nn.Parameter(torch.empty(_weight_shape(given), dtype=given.params_dtype)))

    def forward(self, *args, **kwargs):
        call = _arguments("module/grouped_linear.py", "GroupedLinear.forward", self, *args, **kwargs)
        pairs = zip(call.inp.split(call.m_splits), self.parameters(), strict=True)
        out = torch.cat([_Product.apply(x, weight, self.fuse_wgrad_accumulation) for x, weight in pairs])
        self.wants_transposes = torch.is_grad_enabled() and call.inp.requires_grad
        if state.fp8 and self.wants_transposes:
            out.register_hook(self._check_transposes)
        return out

    def _check_transposes(self, grad):
        assert self.wants_transposes, "2.9 goes by the module's last call, and Hopper's matmul would lack them"


class RMSNorm(nn.RMSNorm):
    def __init__(self, **kwargs):
        given = _arguments("module/rmsnorm.py", "RMSNorm.__init__", self, **kwargs)
        assert not given.zero_centered_gamma
        super().__init__(kwargs.get("hidden_size") or given.normalized_shape, given.eps, dtype=given.params_dtype)


class Fp8Padding(nn.Module):
    def __init__(self, num_gemms, align_size=None):
        super().__init__()

    def forward(self, rows, counts):
        padded = [F.pad(part, (0, 0, 0, -len(part) % 16)) for part in rows.split(counts)]
        return torch.cat(padded), [len(part) for part in padded]


class Fp8Unpadding(Fp8Padding):
    def forward(self, rows, counts):
        parts = rows.split([count + -count % 16 for count in counts])
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def apply_rotary_pos_emb(*args, **kwargs):
    """t is [positions, batch, heads, d] and freqs [positions, 1, 1, rotated dimensions]."""
    given = _arguments("attention/rope.py", "apply_rotary_pos_emb", *args, **kwargs)
    assert given.tensor_format == "sbhd" and given.fused and not given.interleaved
    assert given.freqs.shape[:3] == (len(given.t), 1, 1) and given.freqs.dtype == torch.float32
    state.rotations += 1
    rotated, rest = given.t.float().tensor_split([given.freqs.shape[-1]], dim=-1)
    first, second = rotated.chunk(2, dim=-1)
    rotated = rotated * given.freqs.cos() + torch.cat([-second, first], -1) * given.freqs.sin()
    return torch.cat([rotated, rest], -1).to(given.t.dtype)


@contextmanager
def fp8_autocast(**kwargs):
    given, before = _arguments("quantization.py", "fp8_autocast", **kwargs), state.fp8
    assert type(given.fp8_recipe).__name__ == "Float8CurrentScaling"
    state.fp8 = given.enabled
    yield
    state.fp8 = before


class _Hollow(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, _Hollow(name, (), {"__init__": lambda *args, **kwargs: None}))
        return getattr(cls, name)


class _HollowModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, getattr(_Hollow("names", (), {}), "of_" + name))
        getattr(self, name).__name__ = name
        return getattr(self, name)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        ours = name.startswith("transformer_engine") and ".optimizers." not in name
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        # Megatron has its own gradient norm for when this module has none.
        return ModuleType(spec.name) if spec.name.endswith(".optimizers") else _HollowModule(spec.name)

    def exec_module(self, module):
        pass


def install(source, version):
    """Call before Megatron is imported. `source` is the folder of the real library, in that version."""
    state.source = source
    sys.meta_path.insert(0, _Finder())
    import transformer_engine.common.recipe
    import transformer_engine.pytorch.attention.rope
    import transformer_engine.pytorch.fp8
    import transformer_engine.pytorch.module.base
    import transformer_engine.pytorch.optimizers

    transformer_engine.__version__, pytorch = version, transformer_engine.pytorch
    for thing in (Linear, GroupedLinear, RMSNorm, Fp8Padding, Fp8Unpadding, fp8_autocast):
        setattr(pytorch, thing.__name__, thing)
    pytorch.attention.rope.apply_rotary_pos_emb = apply_rotary_pos_emb
    pytorch.optimizers.FusedAdam, pytorch.optimizers.FusedSGD = torch.optim.AdamW, torch.optim.SGD
    pytorch.module.base.get_dummy_wgrad = lambda shape, dtype, zero=False: torch.full(shape, torch.nan, dtype=dtype)
    pytorch.fp8.check_fp8_support = lambda: (True, "")
    pytorch.fp8.FP8GlobalStateManager.is_fp8_enabled = lambda: state.fp8
    pytorch.fp8.FP8GlobalStateManager.quantization_state.autocast_depth = 0
