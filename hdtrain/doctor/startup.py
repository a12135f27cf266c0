"""Before each stage: say which kernels it will use and, on CUDA, check them."""

import logging
from collections import Counter

from hdtrain.config.schema import Config
from hdtrain.doctor.attention import Form, check_backend
from hdtrain.doctor.finding import Finding
from hdtrain.doctor.training import check_training
from hdtrain.engine import world
from hdtrain.engine.settings import Execution, execution_of
from hdtrain.errors import require
from hdtrain.method.plan import LayerPlan, Plan, make_plan
from hdtrain.model.core_attention import choose_backend, is_staircase

log = logging.getLogger(__name__)

REMEDY = (
    "`hdtrain doctor` lists the versions and checks every backend. To train without the library at fault, set "
    "train.attention=torch or train.transformer_engine=off."
)


def check_kernels(config: Config) -> None:
    """Every rank calls this, inside `world.layout`."""
    plan, execution = make_plan(config.model, config.hd, config.stage.streams), execution_of(config)
    counts = Counter((choose_backend(plan, layer, execution)[0], _form(layer)) for layer in plan.layers)
    choices = ", ".join(f"{name} for {count} {form}" for (name, form), count in counts.items())
    log.info("%s: %s; attention: %s", config.stage.name, execution.summary, choices)
    if config.train.startup_check and world.device().type == "cuda":
        verify(plan, execution)
        log.info("%s: the kernels agree with their references.", config.stage.name)


def verify(plan: Plan, execution: Execution) -> None:
    """Raises on all ranks if any rank's device gives a wrong result."""
    world.together(lambda: _require_passed(_attention_findings(plan, execution)))
    try:
        findings = check_training(execution)
    except Exception as error:
        error.add_note(f"This happened in the start-up check, on a small model. {REMEDY}")
        raise
    world.together(lambda: _require_passed(findings))


def _form(layer: LayerPlan) -> Form:
    return Form(layer.cross_stream, layer.window is not None, is_staircase(layer))


def _attention_findings(plan: Plan, execution: Execution) -> list[Finding]:
    model, backends = plan.model, {}
    for layer in plan.layers:
        name, backend = choose_backend(plan, layer, execution)
        backends[name, _form(layer)] = backend
    return [
        check_backend(name, backend, form, execution.dtype, model.head_dim, model.heads // model.kv_heads)
        for (name, form), backend in backends.items()
    ]


def _require_passed(findings: list[Finding]) -> None:
    failed = [finding for finding in findings if not finding.passed]
    require(not failed, f"The start-up check failed on {world.device()}: {'; '.join(map(str, failed))}. {REMEDY}")
