"""What attention runs on."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.attention import SDPBackend

# Not cuDNN's, which torch prefers from Hopper on. It builds a plan for each key length, and so for each new token.
SDPA_BACKENDS: tuple[SDPBackend, ...] = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)


class Kernels(NamedTuple):
    sdpa: tuple[SDPBackend, ...] = SDPA_BACKENDS
    # (q, k, v, scale) → the output, in place of SDPA where a causal mask is the only one. It takes grouped heads.
    causal: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
