"""An attention backend's output and gradients against a dense mask in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hdkernels import Documents, available_backends, stream_attention
from hdkernels.reference import dense_attention
from hdkernels.selection import can_run
from hdtrain.distributed import world
from hdtrain.doctor.finding import Finding, compare
from hdtrain.doctor.isolation import CheckRunner

# Rounding gives about a quarter of these. A window that is one row too wide exceeds them.
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
LENGTHS = (1, 67, 270, 32, 9)  # one spans several of a kernel's blocks, and none fills its last
STREAMS, WINDOW, KV_HEADS = 3, 5, 2
RESULTS = ("the output", "dq", "dk", "dv")


@dataclass(frozen=True)
class Form:
    """What a layer asks of its backend."""

    cross_stream: bool
    windowed: bool
    staircase: bool = False

    def __str__(self) -> str:
        if not self.cross_stream:
            return "windowed intra" if self.windowed else "intra"
        return ("local" if self.windowed else "full") + (" staircase" if self.staircase else "")


FORMS = tuple(
    Form(cross_stream, windowed, staircase)
    for cross_stream, staircase in ((False, False), (True, False), (True, True))
    for windowed in (False, True)
)


def check_earlier_keys(name: str, backend: Any, window: int | None, dtype: torch.dtype, head_dim: int) -> Finding:
    """As under context parallelism: the queries are only the last rows of each document."""
    generator, device = torch.Generator().manual_seed(0), world.device()
    documents = Documents((-(-length // 3) for length in LENGTHS), device, key_lengths=LENGTHS)
    whole = documents.keys
    ends = zip(whole.offsets[1:], documents.lengths, strict=True)
    late = torch.cat([torch.arange(end - count, end) for end, count in ends]).to(device)
    tensors = torch.randn(4, whole.total, KV_HEADS, head_dim, generator=generator).to(device, dtype)
    exact = [tensor.double().requires_grad_() for tensor in tensors[:3]]
    q, k, v = (tensor[:, None] for tensor in exact)
    out = dense_attention(q, k, v, whole, cross_stream=False, window=window)[late, 0]
    dq, dk, dv = torch.autograd.grad(out, exact, tensors[3, late].double())
    expected = dict(zip(RESULTS, (out.detach(), dq[late], dk, dv), strict=True))

    subject = f"{name} attention with more keys than queries, head size {head_dim}"
    inputs = tensors[0, late], tensors[1], tensors[2]
    out, lse = backend.forward(*inputs, documents, window)
    grads = backend.backward(tensors[3, late], *inputs, out.contiguous(), lse, documents, window)
    return compare(subject, dict(zip(RESULTS, (out, *grads), strict=True)), expected, LIMITS[dtype])


def _leave_nans(device: torch.device) -> None:
    """In a new process, free memory holds zeros. They would hide a kernel that reads a workspace before writing it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        # The allocator keeps these blocks, in its pools for small and for large tensors, and hands them out next.
        sizes = [2**exponent for exponent in range(9, 26) for _ in range(4)]
        blocks = [torch.full([size], 0xFF, dtype=torch.uint8, device=device) for size in sizes]
        del blocks


def forms_of(name: str) -> list[Form]:
    return [form for form in FORMS if can_run(name, needs_lse=form.staircase, needs_window=form.windowed)]


def check_backend(name: str, backend: Any, form: Form, dtype: torch.dtype, head_dim: int, group: int = 3) -> Finding:
    """`group` is the number of Q heads for each KV head."""
    generator, documents = torch.Generator().manual_seed(0), Documents(LENGTHS, world.device())

    def random(*shape: int) -> Tensor:
        return torch.randn(documents.total, *shape, generator=generator).to(world.device(), dtype)

    q, grad = (random(1 if form.staircase else STREAMS, KV_HEADS * group, head_dim) for _ in range(2))
    # As in the model, K and V are views of a wider projection.
    k, v = random(STREAMS, 2 * KV_HEADS, head_dim).chunk(2, dim=2)

    def results(attention: Callable[..., Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v)]
        out = attention(*inputs, documents, cross_stream=form.cross_stream, window=WINDOW if form.windowed else None)
        _leave_nans(out.device)
        tensors = (out.detach(), *torch.autograd.grad(out, inputs, grad.to(dtype)))
        return dict(zip(RESULTS, tensors, strict=True))

    actual = results(partial(stream_attention, backend=backend), dtype)
    return compare(
        _subject(name, form, dtype, head_dim), actual, results(dense_attention, torch.float64), LIMITS[dtype]
    )


def run_attention_check(
    runner: CheckRunner,
    name: str,
    form: Form,
    dtype: torch.dtype,
    head_dim: int,
    group: int = 3,
    *,
    split: bool = False,
) -> list[Finding]:
    """With `split`, also as context parallelism calls it."""
    return runner.run(_subject(name, form, dtype, head_dim), _check, name, form, dtype, head_dim, group, split)


def _check(name: str, form: Form, dtype: torch.dtype, head_dim: int, group: int, split: bool) -> list[Finding]:
    backend = available_backends(world.device(), dtype, head_dim, needs_window=False, may_compile=name == "cpp")[name]
    findings = [check_backend(name, backend, form, dtype, head_dim, group)]
    if split:
        findings.append(check_earlier_keys(name, backend, WINDOW if form.windowed else None, dtype, head_dim))
    return findings


def _subject(name: str, form: Form, dtype: torch.dtype, head_dim: int) -> str:
    return f"{name} attention, {form}, head size {head_dim}, {str(dtype).removeprefix('torch.')}"
