"""All that `hdtrain doctor` looks at."""

import platform
from collections.abc import Iterator, Sequence
from importlib import metadata

import torch

from hdkernels.selection import NAMES, available_backends, can_run, obstacle
from hdkernels.stream_delta_rule import fla_obstacle, in_fla
from hdtrain.config.model import DeltaNetConfig
from hdtrain.doctor.attention import WINDOW, check_backend, check_earlier_keys, forms_of
from hdtrain.doctor.deltanet import check_delta_backend
from hdtrain.doctor.finding import Finding, crashed
from hdtrain.doctor.training import check_training
from hdtrain.engine import libraries, speed, world
from hdtrain.engine.compiler import compiler_obstacle
from hdtrain.engine.settings import DTYPES, Execution

PACKAGES = (
    *("hdtrain", "torch", "triton", "megatron-core", "transformers"),
    *("transformer-engine", "flash-attn", "flash-attn-3", "flash-attn-4", "fla-core", "apex"),
)


def versions() -> dict[str, str]:
    found = {"device": speed.device_name(), "Python": platform.python_version()}
    if world.device().type == "cuda":
        found["compute capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
        found["CUDA"], found["cuDNN"] = str(torch.version.cuda), str(torch.backends.cudnn.version())
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    for package in PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found | {"torch": torch.__version__}  # which, unlike its package, names the CUDA build


def obstacles(head_dim: int) -> dict[str, str | None]:
    """Each optional part, with the reason why it cannot run or None."""
    apex = None if libraries.has_apex_accumulation() else "it needs a CUDA device and apex's CUDA extensions"
    return {
        **{f"{name} attention": obstacle(name, world.device(), torch.bfloat16, head_dim) for name in NAMES},
        "fla DeltaNet": fla_obstacle(world.device()),
        "train.fuse": compiler_obstacle(world.device()),
        "Transformer Engine layers": libraries.transformer_engine_obstacle(),
        "FP8": libraries.fp8_obstacle(),
        "apex accumulation fusion": apex,
    }


def findings(head_dims: Sequence[int]) -> Iterator[Finding]:
    """For each backend, precision and head size its worst layer kind; then a training step in each way there is."""
    precisions = ["bf16"] if world.device().type == "cuda" else ["fp32", "bf16"]
    for dtype in (DTYPES[precision] for precision in precisions):
        for head_dim in head_dims:
            backends = available_backends(world.device(), dtype, head_dim, needs_window=False, may_compile=True)
            for name, backend in backends.items():
                checked = [check_backend(name, backend, form, dtype, head_dim) for form in forms_of(name)]
                if can_run(name, needs_lse=True, needs_window=True):
                    checked += [check_earlier_keys(name, backend, window, dtype, head_dim) for window in (None, WINDOW)]
                yield max(checked, key=lambda finding: finding.error)
    if fla_obstacle(world.device()) is None:
        yield check_delta_backend("fla", in_fla, torch.bfloat16, DeltaNetConfig())

    executions = [Execution(precisions[0], transformer_engine="off")]
    fuse = world.device().type == "cuda" and compiler_obstacle(world.device()) is None  # as train.fuse=auto has it
    if fuse:
        executions.append(Execution("bf16", transformer_engine="off", fuse=True))
    if libraries.transformer_engine_obstacle() is None:
        executions.append(Execution("bf16", transformer_engine="on", fuse=fuse))
    if libraries.fp8_obstacle() is None:
        executions.append(Execution("bf16", transformer_engine="on", fp8=True, fuse=fuse))
    with world.layout(executions[0].parallel):
        for execution in executions:
            try:
                step, adam = check_training(execution)
            except Exception as error:  # whatever a library raises is a finding
                yield crashed(f"a training step on {execution.summary}", error)
            else:
                yield from (step, adam) if execution is executions[0] else (step,)
