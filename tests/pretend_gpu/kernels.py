"""Plain torch in place of what only CUDA has, each as strict about its arguments as the kernel it stands for."""

import sys
from itertools import pairwise
from types import ModuleType

import torch

from tests.kernels import stand_ins
from tests.pretend_gpu import ledger
from tests.pretend_gpu.memory import DeviceMistake, is_on_device, tensors

aten = torch.ops.aten


def _require(condition, message):
    if not condition:
        raise DeviceMistake(message)


def _attention(stand_in, backward):
    def run(*args, **kwargs):
        if not args[0].is_meta:
            return stand_in(*args, **kwargs)
        if backward:
            return tuple(tensor.new_empty(tensor.shape) for tensor in args[1:4])
        q = args[0]
        return q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32), *3 * [q.new_empty(0)]

    return run


def _mixed_product(left, right, out_dtype):
    _require(left.dtype == right.dtype == torch.bfloat16 and out_dtype == torch.float32, "out_dtype is for bf16 → fp32")
    return left.float() @ right.float()


def _mixed_addmm(total, left, right, out_dtype, *, out):
    _require(total.dtype == out.dtype == out_dtype, "self and out must have out_dtype")
    return out.copy_(total + _mixed_product(left, right, out_dtype))


def _check_groups(ends, rows):
    if not ends.is_meta:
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
    with ledger.as_one_kernel():
        _add_products(x, grad, total, ends)
    ledger.launch("products", "grouped_triton", ledger.size_of(x, grad, total, total), 2 * x.numel() * grad.shape[1])


def _add_products(x, grad, total, ends):
    with torch._C.DisableTorchFunction():
        if not total.is_meta:
            for matrix, (start, end) in zip(total, pairwise([0, *ends.tolist()]), strict=True):
                matrix += grad[start:end].T.float() @ x[start:end].float()


class RMSNorm(torch.autograd.Function):
    """One kernel forward and two backward, where a CPU runs a dozen operators."""

    @staticmethod
    def _exact(x, weight, eps):
        return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

    @staticmethod
    def forward(ctx, x, weight, eps):
        x, ctx.eps = x.contiguous(), eps
        ctx.save_for_backward(x, weight)
        ledger.launch("other", "rms_norm", 2 * ledger.size_of(x))
        with ledger.as_one_kernel():
            return RMSNorm._exact(x, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        grad, inputs = grad.contiguous(), [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        ledger.launch("other", "rms_norm_backward", 5 * ledger.size_of(grad), kernels=2)
        with ledger.as_one_kernel(), torch.enable_grad():
            return *torch.autograd.grad(RMSNorm._exact(*inputs, ctx.eps), inputs, grad), None


def _compile(function=None, **options):
    """Runs the function as it is, and enters it as Inductor's kernels. Real compilation is tested on the CPU."""

    def compiled(*args, **kwargs):
        _require(len(set(map(is_on_device, tensors(args, kwargs)))) < 2, "A compiled function got two devices")
        with ledger.as_one_kernel() as operators:
            result = function(*args, **kwargs)
        ledger.compiled_function(function.__name__.strip("_"), (args, kwargs), result, operators)
        return result

    return _compile if function is None else compiled


STAND_INS = {
    aten._flash_attention_forward.default: _attention(stand_ins.torch_forward, backward=False),
    aten._flash_attention_backward.default: _attention(stand_ins.torch_backward, backward=True),
    aten._cudnn_attention_forward.default: _attention(stand_ins.cudnn_forward, backward=False),
    aten._cudnn_attention_backward.default: _attention(stand_ins.cudnn_backward, backward=True),
    aten.mm.dtype: _mixed_product,
    aten.addmm.dtype_out: _mixed_addmm,
    aten._grouped_mm.default: _grouped_mm,
}


def install():
    torch.compile = _compile
    module = sys.modules["hdkernels.grouped_triton"] = ModuleType("hdkernels.grouped_triton")
    module.add_weight_gradients = _add_weight_gradients
