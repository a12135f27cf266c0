"""Before a stage or a command: settle which kernels it will use and, on CUDA, check them."""

import logging
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch.distributed as dist

from hdtrain import attempt
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution, execution_of
from hdtrain.doctor.finding import Finding, failures
from hdtrain.doctor.isolation import CheckRunner
from hdtrain.doctor.mixers import KERNELS, MixerKernels
from hdtrain.doctor.small_model import small_plan
from hdtrain.doctor.training import NO_SAVINGS, Savings, check_training, run_training_check
from hdtrain.errors import UserError, require
from hdtrain.fusion.compiler import compiler_unsupported_reason
from hdtrain.method.plan import Plan, make_plan
from hdtrain.spec.recompute import Recomputation

log = logging.getLogger(__name__)

REMEDY = (
    "`hdtrain doctor` lists the versions and checks every backend. To do without the library at fault, set "
    "train.attention=torch, train.fuse=off or train.transformer_engine=off. Other commands take --attention and "
    "--transformer-engine."
)


def require_compiler(stages: Sequence[Config]) -> None:
    if any(config.train.fuse == "on" for config in stages):
        reason = compiler_unsupported_reason(world.device())
        require(reason is None, f"train.fuse is on, but {reason}. Install a C++ compiler, or set train.fuse=off.")


def checked_execution(config: Config, planned: Recomputation | None = None) -> Execution:
    """Every rank calls this, inside `world.layout`, and gets the same answer."""
    plan, execution = make_plan(config.model, config.hd, config.stage.streams), execution_of(config)
    execution = replace(execution, recompute=planned or execution.recompute)
    if execution.fuse:
        world.together(lambda: require_compiler([config]))
        if reason := next(filter(None, world.together(lambda: compiler_unsupported_reason(world.device()))), None):
            log.warning(
                "%s runs unfused, and so more slowly: %s. Is a C compiler installed?", config.stage.name, reason
            )
            execution = replace(execution, fuse=False)
    if config.train.startup_check and world.device().type == "cuda":
        savings = Savings(config.lora.rank > 0, config.optim.offload)
        execution = verify(plan, execution, may_unfuse=config.train.fuse == "auto", savings=savings)
        log.info("%s: the kernels agree with their references.", config.stage.name)
    log_choices(config.stage.name, plan, execution)
    return execution


def log_choices(title: str, plan: Plan, execution: Execution) -> None:
    counts = Counter(_uses(plan, execution))
    choices = ", ".join(f"{name} for {count} {form}" for (_, name, form), count in counts.items())
    log.info("%s: %s; attention: %s", title, execution.summary, choices)
    for advice in filter(None, (kernels.advice(name) for kernels, name, _ in counts)):
        log.warning("%s", advice)


def verify(plan: Plan, execution: Execution, *, may_unfuse: bool = False, savings: Savings = NO_SAVINGS) -> Execution:
    """`execution`, less what `auto` chose and failed. Raises on all ranks if any device still gives a wrong result."""
    with CheckRunner(world.device()) as runner:
        execution = _with_sound_mixers(runner, [plan, small_plan(execution.parallel, plan.model)], execution)
        isolated = all(world.together(lambda: runner.is_isolated))
        if isolated:
            execution = _with_sound_step(runner, plan, execution, may_unfuse, savings)
    if dist.get_world_size() > 1 or not isolated:
        _check_layout(plan, execution, savings)
    return execution


def failed_check(findings: Sequence[Finding], has_failed: Sequence[object] = ()) -> UserError:
    """`has_failed` is by rank. What passes on some devices is the fault of the others, and not of a library."""
    error = UserError(f"The start-up check failed on {world.device()}: {'; '.join(map(str, findings))}. {REMEDY}")
    ranks = [rank for rank, failed in enumerate(has_failed) if failed]
    return error if all(has_failed) else attempt.blamed(error, "error", ranks)


def _uses(plan: Plan, execution: Execution) -> Iterator[tuple[MixerKernels, str, Hashable]]:
    """For each layer: its kind of kernel, its backend's name, and the form in which it calls that."""
    for layer, parts in zip(plan.layers, plan.parts, strict=True):
        kernels = KERNELS[parts.mixer.name]
        yield kernels, *kernels.choice(plan, layer, execution)


def pass_over(name: str, findings: Sequence[Finding], asked: str, has_failed: Sequence[object] = ()) -> None:
    """Raises unless `auto` chose the backend. torch's is the last resort, and the reference of the training check."""
    if name in (asked, "torch"):
        raise failed_check(findings, has_failed)
    log.warning("Taking the next attention backend, as %s failed the start-up check: %s", name, findings[0])


def _with_sound_mixers(runner: CheckRunner, plans: Sequence[Plan], execution: Execution) -> Execution:
    while any(of_ranks := world.together(partial(_failed_backends, runner, plans, execution))):
        failed = dict(ChainMap(*of_ranks))
        for name, findings in failed.items():
            pass_over(name, findings, execution.attention, [name in each for each in of_ranks])
        execution = replace(execution, avoided_attention=execution.avoided_attention | set(failed))
    return execution


def _failed_backends(runner: CheckRunner, plans: Sequence[Plan], execution: Execution) -> dict[str, list[Finding]]:
    failed: dict[str, list[Finding]] = {}
    for plan in plans:
        mixers = (parts.mixer for parts in plan.parts)
        uses = {
            (*use, mixer.model.head_dim): mixer.model for use, mixer in zip(_uses(plan, execution), mixers, strict=True)
        }
        for (kernels, name, form, _), model in uses.items():
            if name not in failed and (found := failures(kernels.check(runner, name, form, model, execution))):
                failed[name] = found
    return failed


def _with_sound_step(
    runner: CheckRunner, plan: Plan, execution: Execution, may_unfuse: bool, savings: Savings
) -> Execution:
    """The first that passes of `execution`, and of it without Transformer Engine, without fusion, or without both."""
    ways = [execution]
    if execution.transformer_engine == "auto" and execution.uses_transformer_engine and not execution.fp8:
        ways.append(replace(execution, transformer_engine="off"))
    if execution.fuse and may_unfuse:
        ways += [replace(way, fuse=False) for way in ways]
    failed: list[Finding] = []
    for way in ways:
        of_ranks = world.together(partial(run_training_check, runner, way, plan.model, savings))
        if not (newly_failed := failures(chain(*of_ranks))):
            if failed:
                log.warning("Taking %s, as the start-up check failed for %s", way.summary, failed[0])
            return way
        failed.append(newly_failed[0])
    raise failed_check(failed, list(map(failures, of_ranks)))


def _check_layout(plan: Plan, execution: Execution, savings: Savings) -> None:
    """The collectives need the job's own ranks."""
    try:
        findings = check_training(execution, plan.model, savings)
    except Exception as error:
        error.add_note(f"This happened in the start-up check, on a small model. {REMEDY}")
        raise
    if any(of_ranks := world.together(lambda: failures(findings))):
        raise failed_check(list(dict.fromkeys(chain(*of_ranks))), of_ranks)
