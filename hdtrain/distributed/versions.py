"""Every difference between the supported versions of Megatron-core, 0.16 and 0.21."""

from typing import Any

import megatron.core
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts, moe_utils

VERSION = tuple(int(part) for part in megatron.core.__version__.split(".")[:2])


def patch() -> None:
    # Without Transformer Engine, 0.16 leaves this name undefined and its router fails on it.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


def grouped_linears(first: type, second: type) -> Any:
    """The submodules of `TEGroupedMLP`, which got a class of their own after 0.16."""
    return getattr(experts, "GroupedMLPSubmodules", MLPSubmodules)(linear_fc1=first, linear_fc2=second)
