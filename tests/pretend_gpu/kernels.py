"""Plain torch in place of what only CUDA has, each as strict about its arguments as the kernel it stands for."""

import sys
from itertools import pairwise
from types import ModuleType

import torch

from tests.kernels import stubs
from tests.pretend_gpu.memory import DeviceMistake, is_on_device

aten = torch.ops.aten


def _require(condition, message):
    if not condition:
        raise DeviceMistake(message)


def _mixed_product(left, right, out_dtype):
    _require(left.dtype == right.dtype == torch.bfloat16 and out_dtype == torch.float32, "out_dtype is for bf16 → fp32")
    return left.float() @ right.float()


def _mixed_addmm(total, left, right, out_dtype, *, out):
    _require(total.dtype == out.dtype == out_dtype, "self and out must have out_dtype")
    return out.copy_(total + _mixed_product(left, right, out_dtype))


def _check_groups(ends, rows):
    bounds = [0, *ends.tolist()]
    _require(all(start < end for start, end in pairwise(bounds)), "A group is empty: its result is undefined")
    _require(bounds[-1] == rows, "Rows beyond the last group are left unwritten")


def _grouped_mm(left, right, ends):
    _require(left.dtype == right.dtype == torch.bfloat16, "Other types fall back to a loop that waits for the device")
    _require(not any(x.storage_offset() % 8 for x in (left, right)), "expected data_ptr to be aligned to 16 bytes")
    _check_groups(ends, len(left) if right.dim() == 3 else len(right))
    return aten._grouped_mm(left, right, ends)


def _add_weight_gradients(x, grad, total, ends):
    """hdkernels' Triton kernel, which has tests of its own."""
    _require(all(map(is_on_device, (x, grad, total, ends))), "Triton cannot read a CPU tensor")
    _require(total.is_contiguous() and total.dtype == torch.float32 and ends.dtype == torch.int32, "wrong layout")
    with torch._C.DisableTorchFunction():
        for matrix, (start, end) in zip(total, pairwise([0, *ends.tolist()]), strict=True):
            matrix += grad[start:end].T.float() @ x[start:end].float()


def _compile(function=None, **options):
    """Real compilation is tested on the CPU, and on the null GPU."""
    return _compile if function is None else function


STAND_INS = {
    aten._flash_attention_forward.default: stubs.torch_forward,
    aten._flash_attention_backward.default: stubs.torch_backward,
    aten._cudnn_attention_forward.default: stubs.cudnn_forward,
    aten._cudnn_attention_backward.default: stubs.cudnn_backward,
    aten.mm.dtype: _mixed_product,
    aten.bmm.dtype: _mixed_product,
    aten.addmm.dtype_out: _mixed_addmm,
    aten._grouped_mm.default: _grouped_mm,
}


def install():
    torch.compile = _compile
    module = sys.modules["hdkernels.grouped_triton"] = ModuleType("hdkernels.grouped_triton")
    module.add_weight_gradients = _add_weight_gradients
