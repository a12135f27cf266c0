"""Every difference between the supported versions of Megatron-core, 0.16 and 0.21."""

from functools import partial
from typing import Any

import megatron.core
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts, moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec

VERSION = tuple(int(part) for part in megatron.core.__version__.split(".")[:2])


def mend() -> None:
    # Without Transformer Engine, 0.16 leaves this name undefined and its router fails on it.
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None


def builder(module: type, **arguments: Any) -> Any:
    """How `MoELayer` is told to build a part: a spec in 0.16, a callable later."""
    return ModuleSpec(module, params=arguments) if VERSION < (0, 17) else partial(module, **arguments)


def grouped_linears(first: type, second: type) -> Any:
    """The submodules of `TEGroupedMLP`, which got a class of their own after 0.16."""
    return getattr(experts, "GroupedMLPSubmodules", MLPSubmodules)(linear_fc1=first, linear_fc2=second)
