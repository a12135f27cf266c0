"""A DeltaNet backend's output and gradients against the recurrence in float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hdkernels import Documents
from hdkernels.reference import recurrent_delta_rule
from hdkernels.stream_delta_rule import DeltaBackend, stream_delta_rule
from hdtrain.config.model import DeltaNetConfig
from hdtrain.doctor.finding import Finding, compare, crashed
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

    subject = f"{name} DeltaNet, head size {sizes.key_dim}, {str(dtype).removeprefix('torch.')}"
    expected = results(recurrent_delta_rule, [tensor.double() for tensor in given])
    try:
        return compare(subject, results(partial(stream_delta_rule, backend=backend), given), expected, LIMITS[dtype])
    except Exception as error:  # whatever a library raises is a finding
        return crashed(subject, error)
