"""The weight gradients of all groups, added to float32 totals by the kernel that computes them.

`torch._grouped_mm` can only write a new bf16 tensor, and adding that takes about as long as the matmul itself.
"""

import triton
import triton.language as tl
from torch import Tensor

# Two such blocks fit in a Hopper SM's shared memory, so one's sum is stored while the other multiplies.
TILE, ROWS_AT_ONCE = 128, 64
LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton.jit
def kernel(
    x: tl.tensor,
    grad: tl.tensor,
    total: tl.tensor,
    ends: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    tile: tl.constexpr,
    rows_at_once: tl.constexpr,
) -> None:
    """One program for each tile of each group's matrix, so no two write to one place."""
    group, tiles_across = tl.program_id(1), tl.cdiv(inputs, tile)
    down = tl.program_id(0) // tiles_across * tile + tl.arange(0, tile)
    across = tl.program_id(0) % tiles_across * tile + tl.arange(0, tile)
    start, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)

    product = tl.zeros((tile, tile), tl.float32)
    for first in range(start, end, rows_at_once):
        rows = (first + tl.arange(0, rows_at_once)).to(tl.int64)[:, None]
        left = tl.load(grad + rows * outputs + down[None, :], mask=(rows < end) & (down < outputs)[None, :], other=0)
        right = tl.load(x + rows * inputs + across[None, :], mask=(rows < end) & (across < inputs)[None, :], other=0)
        product = tl.dot(tl.trans(left), right, product)

    targets = total + (group.to(tl.int64) * outputs + down[:, None]) * inputs + across[None, :]
    inside = (down < outputs)[:, None] & (across < inputs)[None, :]
    tl.store(targets, tl.load(targets, mask=inside) + product, mask=inside)


def add_weight_gradients(x: Tensor, grad: Tensor, total: Tensor, ends: Tensor) -> None:
    """x is [rows, inputs] and grad [rows, outputs]. total is [groups, outputs, inputs], and contiguous."""
    groups, outputs, inputs = total.shape
    grid = triton.cdiv(outputs, TILE) * triton.cdiv(inputs, TILE), groups
    kernel[grid](x.contiguous(), grad.contiguous(), total, ends, inputs, outputs, TILE, ROWS_AT_ONCE, **LAUNCH)
