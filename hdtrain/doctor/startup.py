"""Before each stage: settle which kernels it will use and, on CUDA, check them."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hdkernels.stream_delta_rule import fla_obstacle
from hdtrain.config.schema import Config
from hdtrain.doctor.attention import WINDOW, Form, check_backend, check_earlier_keys
from hdtrain.doctor.deltanet import check_delta_backend
from hdtrain.doctor.finding import Finding
from hdtrain.doctor.small_model import small_plan
from hdtrain.doctor.training import check_training
from hdtrain.engine import world
from hdtrain.engine.compiler import compiler_obstacle
from hdtrain.engine.settings import Execution, execution_of
from hdtrain.errors import require
from hdtrain.method.plan import Plan, make_plan
from hdtrain.model.core_attention import choose_backend, is_staircase
from hdtrain.model.deltanet import choose_delta_backend

log = logging.getLogger(__name__)

REMEDY = (
    "`hdtrain doctor` lists the versions and checks every backend. To train without the library at fault, set "
    "train.attention=torch, train.fuse=off or train.transformer_engine=off."
)


def require_compiler(stages: Sequence[Config]) -> None:
    if any(config.train.fuse == "on" for config in stages):
        reason = compiler_obstacle(world.device())
        require(reason is None, f"train.fuse is on, but {reason}. Install a C++ compiler, or set train.fuse=off.")


def checked_execution(config: Config) -> Execution:
    """Every rank calls this, inside `world.layout`, and gets the same answer."""
    plan, execution = make_plan(config.model, config.hd, config.stage.streams), execution_of(config)
    if execution.fuse:
        world.together(lambda: require_compiler([config]))
        if reason := next(filter(None, world.together(lambda: compiler_obstacle(world.device()))), None):
            log.warning(
                "%s runs unfused, and so more slowly: %s. Is a C compiler installed?", config.stage.name, reason
            )
            execution = replace(execution, fuse=False)
    if config.train.startup_check and world.device().type == "cuda":
        execution = verify(plan, execution)
        log.info("%s: the kernels agree with their references.", config.stage.name)
    counts = Counter((name, form) for name, _, form in _uses(plan, execution))
    choices = ", ".join(f"{name} for {count} {form}" for (name, form), count in counts.items())
    log.info("%s: %s; attention: %s", config.stage.name, execution.summary, choices)
    if ("torch", "DeltaNet") in counts and world.device().type == "cuda" and (reason := fla_obstacle(world.device())):
        log.warning("DeltaNet runs in plain torch, which is slow: %s. Install hdtrain's deltanet extra.", reason)
    return execution


check_kernels = checked_execution  # its released name


def verify(plan: Plan, execution: Execution) -> Execution:
    """`execution`, less the backends that failed. Raises on all ranks if any device still gives a wrong result."""
    execution = _with_sound_attention([plan, small_plan(execution.parallel, plan.model)], execution)
    try:
        findings = check_training(execution, plan.model)
    except Exception as error:
        error.add_note(f"This happened in the start-up check, on a small model. {REMEDY}")
        raise
    world.together(lambda: _require_passed(findings))
    return execution


def _with_sound_attention(plans: Sequence[Plan], execution: Execution) -> Execution:
    failed: dict[str, list[Finding]] = {}
    while True:
        execution = replace(execution, avoided_attention=frozenset(failed))
        of_ranks = world.together(partial(_failed_backends, plans, execution))
        newly_failed = {name: findings for of_rank in of_ranks for name, findings in of_rank.items()}
        if not newly_failed:
            return execution
        for name, findings in newly_failed.items():
            # torch's kernel is the last resort, and the reference of the training check.
            if name in (execution.attention, "torch"):
                _require_passed(findings)
            log.warning("Taking the next attention backend, as %s failed the start-up check: %s", name, findings[0])
        failed |= newly_failed


def _uses(plan: Plan, execution: Execution) -> Iterator[tuple[str, Any, Form | str]]:
    """For each layer: its backend's name, the backend, and what it is asked for."""
    for layer, parts in zip(plan.layers, plan.parts, strict=True):
        if parts.mixer.softmax:
            form = Form(layer.cross_stream, layer.window is not None, is_staircase(layer))
            yield *choose_backend(plan, layer, execution), form
        else:
            yield *choose_delta_backend(execution), "DeltaNet"


def _failed_backends(plans: Sequence[Plan], execution: Execution) -> dict[str, list[Finding]]:
    failed: dict[str, list[Finding]] = {}
    for plan in plans:
        model, dtype = plan.model, execution.dtype
        for name, backend, form in dict.fromkeys(_uses(plan, execution)):
            if isinstance(form, Form):
                finding = check_backend(name, backend, form, dtype, model.head_dim, model.heads // model.kv_heads)
                if finding.passed and execution.parallel.cp > 1:
                    finding = check_earlier_keys(
                        name, backend, WINDOW if form.windowed else None, dtype, model.head_dim
                    )
            else:
                finding = check_delta_backend(name, backend, dtype, model.deltanet)
            if not finding.passed:
                failed.setdefault(name, []).append(finding)
    return failed


def _require_passed(findings: list[Finding]) -> None:
    failed = [finding for finding in findings if not finding.passed]
    require(not failed, f"The start-up check failed on {world.device()}: {'; '.join(map(str, failed))}. {REMEDY}")
