"""The kernels of scoring and of generation, chosen and checked as those of training are."""

import logging
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hdkernels import Documents, available_backends, stream_attention
from hdkernels.tiled import WIDEST_FLASH_HEAD
from hdtrain import process
from hdtrain.config.kernels import KernelChoice
from hdtrain.config.model import ModelConfig
from hdtrain.distributed import libraries, world
from hdtrain.distributed.settings import DTYPES, Execution, resolve_precision
from hdtrain.doctor.attention import LIMITS, Form, run_attention_check
from hdtrain.doctor.finding import Finding, compare, failures
from hdtrain.doctor.isolation import CheckRunner
from hdtrain.doctor.startup import log_choices, pass_over, verify
from hdtrain.fusion import compiler
from hdtrain.hf.modeling.kernels import SDPA_BACKENDS, Kernels
from hdtrain.method.plan import Plan

log = logging.getLogger(__name__)


def scoring_execution(title: str, plan: Plan, choice: KernelChoice) -> Execution:
    """For the training model: float32 on a CPU, bf16 on CUDA. Call inside `world.layout`."""
    precision, device = resolve_precision("auto", plan.model), world.device()
    libraries.check_attention(choice.attention, device, DTYPES[precision], plan.model.head_dim, "--attention")
    libraries.check_transformer_engine(choice.transformer_engine, "--transformer-engine")
    execution = Execution(precision, attention=choice.attention, transformer_engine=choice.transformer_engine)
    if device.type == "cuda":
        execution = verify(plan, execution) if choice.startup_check else execution
        log_choices(title, plan, execution)
    return execution


def generation_kernels(model: ModelConfig, device: torch.device, dtype: torch.dtype, choice: KernelChoice) -> Kernels:
    """For the model of the modeling file. A backend runs the prompts that need no mask, and torch's SDPA the rest."""
    if choice.attention not in ("auto", "torch"):
        libraries.check_attention(choice.attention, device, dtype, model.head_dim, "--attention")
    if device.type != "cuda":
        return Kernels()
    if process.is_ours:  # the model compiles after `load` has returned, so a program's variables could not be put back
        compiler.keep_caches_on_this_node()
    device = world.device() if device.index is None else device
    backends = available_backends(device, dtype, model.head_dim, needs_window=False)
    names = list(backends) if choice.attention == "auto" else [choice.attention]
    name, sdpa = next(iter(names), "torch"), SDPA_BACKENDS
    if choice.startup_check:
        with torch.cuda.device(device), CheckRunner(device) as runner:
            name = _first_sound(runner, names, model, dtype, choice.attention)
            sdpa = _sound_sdpa(runner, model, dtype)
    log.info("Attention: %s for unpadded prompts, and torch's SDPA for the rest", name)
    return Kernels(sdpa, None if name == "torch" else partial(_causal_attention, backends[name]))


def _first_sound(runner: CheckRunner, names: list[str], model: ModelConfig, dtype: torch.dtype, asked: str) -> str:
    form, group = Form(cross_stream=True, windowed=False), model.heads // model.kv_heads
    for name in names:
        if name == "torch":  # SDPA has that kernel
            break
        if not (failed := failures(run_attention_check(runner, name, form, dtype, model.head_dim, group))):
            return name
        pass_over(name, failed, asked)
    return "torch"


def _sound_sdpa(runner: CheckRunner, model: ModelConfig, dtype: torch.dtype) -> tuple[SDPBackend, ...]:
    if failed := failures(runner.run("torch's SDPA", _check_sdpa, dtype, model.head_dim)):
        log.warning("Attention runs unfused, as the start-up check failed for %s", failed[0])
        return (SDPBackend.MATH,)
    return SDPA_BACKENDS


def _check_sdpa(dtype: torch.dtype, head_dim: int) -> list[Finding]:
    """A prompt, and a few rows under a mask as in decoding: torch has another kernel for each."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 2, 270, head_dim, generator=generator).to(world.device(), dtype)
    mask = (torch.rand(2, 1, 4, 270, generator=generator) < 0.5).to(world.device())

    def results(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        return {
            "a prompt": F.scaled_dot_product_attention(q, k, v, is_causal=True),
            "masked rows": F.scaled_dot_product_attention(q[:, :, -4:], k, v, mask),
        }

    with sdpa_kernel(list(SDPA_BACKENDS)):
        actual, expected = results(*inputs), results(*inputs.double())
    return [compare(f"torch's SDPA, head size {head_dim}", actual, expected, LIMITS[dtype])]


def _causal_attention(backend: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """All are [batch, heads, rows, head_dim]."""
    batch, _, rows, head_dim = q.shape
    if head_dim > WIDEST_FLASH_HEAD:  # some layers' may be wider than those that the backend was chosen for
        backend = None
    factor = scale / head_dim**-0.5
    q, k, v = (x.transpose(1, 2).flatten(0, 1)[:, None] for x in (q if factor == 1 else q * factor, k, v))
    out = stream_attention(q, k, v, Documents([rows] * batch, q.device), cross_stream=True, backend=backend)
    return out.view(batch, rows, -1, head_dim).transpose(1, 2)
