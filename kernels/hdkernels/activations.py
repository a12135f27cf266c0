"""What a gated MLP does between its linears."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    kind: str = "silu"  # or gelu_tanh, or clamped_swiglu, which alone reads the next two
    alpha: float = 1.702
    limit: float = 7.0


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    kind, alpha, limit = activation
    if kind == "clamped_swiglu":
        return F.silu(alpha * gate.clamp(max=limit)) / alpha * (up.clamp(-limit, limit) + 1)
    return (F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    (kind, alpha, limit), aten = activation, torch.ops.aten
    if kind == "silu":
        return aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
    if kind == "gelu_tanh":
        return aten.gelu_backward(grad * up, gate, approximate="tanh"), F.gelu(gate, approximate="tanh").mul_(grad)
    scaled = alpha * gate.clamp(max=limit)
    dgate = aten.silu_backward(grad * (up.clamp(-limit, limit) + 1), scaled) * (gate <= limit)
    return dgate, grad * F.silu(scaled) / alpha * (up.abs() <= limit)
