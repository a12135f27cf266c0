"""`train.fuse`: element-wise functions through torch.compile, compiled for any number of rows.

Only functions of plain tensors are compiled, inside our own autograd functions. So what a step saves for its backward
pass, and which collectives it calls, is the same fused and unfused.
"""

import os
import socket
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# A function has a version for each width and precision that it meets: a few in one model, more in a sweep.
MOST_VERSIONS = 256


def fused_if(fuse: bool, function: Function) -> Function:
    return fused(function) if fuse else function


@cache
def fused(function: Function) -> Function:
    """In each argument of two or more dimensions the first counts rows, and may change from call to call."""
    # Else the first call's rows would decide for good whether a CPU kernel uses threads, and so how it rounds.
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options={"cpp.min_chunk_size": 1})

    def call(*arguments: Any) -> Any:
        # For each call, as the backward pass has a thread of its own on CUDA.
        with torch._dynamo.config.patch(recompile_limit=MOST_VERSIONS):
            return compiled(*map(_with_any_rows, arguments))

    return cast(Function, call)


def _with_any_rows(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    alias = argument.detach()
    if alias.dim() > 1 and len(alias) > 1:
        torch._dynamo.mark_dynamic(alias, 0)
    return alias


@cache
def compiler_obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for `device`, or None. Triton needs a C compiler, and a CPU a C++ compiler."""
    try:
        # Past the graph cache, which would answer for a compiler that has since gone.
        with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
            fused(_doubled)(torch.ones(2, 8, device=device))
    except Exception as error:  # a missing compiler, header or Triton each fails in its own way
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        return f"torch.compile fails here ({type(cause).__name__}: {first_line})"
    return None


def _doubled(x: Tensor) -> Tensor:
    return 2 * x


def keep_caches_on_this_node() -> None:
    """Triton caches in the home folder and Inductor in TMPDIR. Nodes that share those race for the same files."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    default = default_cache_dir()
    folder = Path(default, socket.gethostname())
    # Importing torch's compiler writes the default into the environment.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default) == default:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
