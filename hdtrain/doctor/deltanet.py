"""A DeltaNet backend's output and gradients against the recurrence in float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hdkernels import Documents
from hdkernels.reference import recurrent_delta_rule
from hdkernels.stream_delta_rule import DeltaBackend, in_fla, in_torch, stream_delta_rule
from hdtrain.config.model import DeltaNetConfig
from hdtrain.doctor.finding import Finding, compare
from hdtrain.doctor.isolation import Examiner
from hdtrain.engine import world

LIMITS = {torch.float32: 1e-5, torch.bfloat16: 4e-2}  # a state that outlives its document gives ten times that
LENGTHS, STREAMS = (1, 67, 130, 9), 2


def check_delta_backend(name: str, backend: DeltaBackend, dtype: torch.dtype, sizes: DeltaNetConfig) -> Finding:
    generator, documents = torch.Generator().manual_seed(0), Documents(LENGTHS, world.device())
    heads = sizes.value_heads // sizes.key_heads

    def random(*shape: int) -> Tensor:
        return torch.randn(documents.total, STREAMS, *shape, generator=generator).to(world.device(), dtype)

    q, k = random(1, sizes.key_dim), random(1, sizes.key_dim)
    v, grad = random(heads, sizes.value_dim), random(heads, sizes.value_dim)
    given = [q, k, v, -0.05 * random(heads).float().abs(), random(heads).sigmoid()]

    def results(rule: Callable[..., Tensor], tensors: list[Tensor]) -> dict[str, Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        out = rule(*inputs, documents)
        found = (out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype)))
        return dict(zip(("the output", "dq", "dk", "dv", "the decay's gradient", "dbeta"), found, strict=True))

    expected = results(recurrent_delta_rule, [tensor.double() for tensor in given])
    actual = results(partial(stream_delta_rule, backend=backend), given)
    return compare(_subject(name, dtype, sizes), actual, expected, LIMITS[dtype])


def examine_deltanet(examiner: Examiner, name: str, dtype: torch.dtype, sizes: DeltaNetConfig) -> list[Finding]:
    return examiner.run(_subject(name, dtype, sizes), _check, name, dtype, sizes)


def _check(name: str, dtype: torch.dtype, sizes: DeltaNetConfig) -> list[Finding]:
    return [check_delta_backend(name, in_fla if name == "fla" else in_torch, dtype, sizes)]


def _subject(name: str, dtype: torch.dtype, sizes: DeltaNetConfig) -> str:
    return f"{name} DeltaNet, head size {sizes.key_dim}, {str(dtype).removeprefix('torch.')}"
