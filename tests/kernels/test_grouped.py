"""Grouped products against a loop. Triton's kernel runs in its interpreter, and is compiled for real GPUs."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from hdkernels.grouped import GroupedMatmuls, Groups

SIZES, INPUTS, OUTPUTS = [1, 70, 64, 3], 136, 24
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def operands(dtype):
    generator = torch.Generator().manual_seed(0)
    x, grad = (torch.randn(sum(SIZES), width, generator=generator).to(dtype) for width in (INPUTS, OUTPUTS))
    total = torch.randn(len(SIZES), OUTPUTS, INPUTS, generator=generator)
    pairs = zip(grad.double().split(SIZES), x.double().split(SIZES), strict=True)
    expected = total + torch.stack([left.T @ right for left, right in pairs])
    return x, grad, total, torch.tensor(SIZES).cumsum(0, dtype=torch.int32), expected.float()


@pytest.mark.parametrize("at_once", [False, True])
def test_products_and_weight_gradients_are_those_of_a_loop(at_once):
    x, grad, total, ends, expected = operands(torch.float32)
    products, matrices = GroupedMatmuls(at_once, triton=False), total.mT.clone()
    by_row = matrices.repeat_interleave(torch.tensor(SIZES), dim=0)
    out = products.multiply(x, matrices, Groups(ends))
    torch.testing.assert_close(out, (x[:, None].double() @ by_row.double())[:, 0].float(), atol=1e-4, rtol=0)
    products.add_weight_gradients(x, grad, total, Groups(ends))
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=0)


def interpret():
    from hdkernels import grouped_triton

    *arguments, expected = operands(torch.float16)  # the interpreter has no product in bf16
    grouped_triton.add_weight_gradients(*arguments)
    torch.testing.assert_close(arguments[2], expected, atol=1e-4, rtol=0)


@needs_triton
def test_tritons_kernel_adds_the_same_gradients():
    command = [sys.executable, "-c", "from tests.kernels.test_grouped import interpret; interpret()"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_triton
@pytest.mark.parametrize(("capability", "instruction"), [(90, "wgmma"), (100, "tcgen05.mma")])
def test_tritons_kernel_compiles_to_the_matrix_units(capability, instruction, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from hdkernels import grouped_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pointers = {"x": "*bf16", "grad": "*bf16", "total": "*fp32", "ends": "*i32"}
    sizes = {"inputs": 2048, "outputs": 1536, "tile": grouped_triton.TILE, "rows_at_once": grouped_triton.ROWS_AT_ONCE}
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(pointers))}
    source = triton.compiler.ASTSource(
        grouped_triton.kernel, pointers | dict.fromkeys(sizes, "constexpr"), sizes, aligned
    )
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), grouped_triton.LAUNCH)
    assert instruction in compiled.asm["ptx"] and 2 * compiled.metadata.shared <= 227 * 1024
