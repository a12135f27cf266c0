"""One training step of a small model with the fast kernels and libraries, against the same step without them.

The two differ in their micro-batch too, so that accumulation is checked even where no library is installed.
"""

import math
from dataclasses import replace
from statistics import median_low

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.backbone.tensors import is_trained, tensor_shapes
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import OptimConfig, ParallelConfig
from hdtrain.doctor.finding import Finding, compare
from hdtrain.doctor.isolation import Examiner
from hdtrain.doctor.small_model import SteadyWeights, small_plan, small_samples
from hdtrain.engine import world
from hdtrain.engine.optimizer import Optimizer
from hdtrain.engine.settings import Execution
from hdtrain.method.plan import Plan
from hdtrain.model.pipeline import build_chunks
from hdtrain.model.placement import placement_of
from hdtrain.model.trainer import Trainer

# About three times what rounding gives over four layers. A misplaced weight gives 1 or more.
LIMITS = {"fp32": 1e-4, "bf16": 0.06, "fp8": 0.4}
OPTIM, LR, STEPS_BEFORE = OptimConfig(clip=0), 0.01, 4


def examine_training(examiner: Examiner, execution: Execution, like: ModelConfig | None = None) -> list[Finding]:
    """On one rank, whatever the layout of `execution`."""
    alone = replace(execution, parallel=ParallelConfig(overlap=execution.parallel.overlap))
    return examiner.run(_subject(execution), _check_alone, alone, like)


def _check_alone(execution: Execution, like: ModelConfig | None) -> list[Finding]:
    with world.layout(execution.parallel):
        return check_training(execution, like)


def _subject(execution: Execution) -> str:
    return f"a training step on {execution.summary}"


def check_training(execution: Execution, like: ModelConfig | None = None) -> list[Finding]:
    """Every rank calls this, inside `world.layout(execution.parallel)`."""
    execution = replace(execution, parallel=replace(execution.parallel, split="even"))
    plain = replace(
        execution,
        fp8=False,
        recompute=False,
        parallel=replace(execution.parallel, overlap="off"),
        attention="torch",
        transformer_engine="off",
        fused_accumulation=False,
        fuse=False,
        grouped_experts=False,
    )
    plan = small_plan(execution.parallel, like)
    (expected, _), (actual, optimizer) = _results(plan, plain, 2), _results(plan, execution, 1)
    # Some gradients are zero but for rounding, such as those of experts without rows.
    norms = torch.stack([value.norm() for value in expected.values()]).tolist()
    floor = 0.1 * median_low([norm for norm in norms if norm] or [1.0])
    # A deep pipeline needs a deep model, and bf16's error grows with the depth. FP8's hardly does.
    limit = max(LIMITS[execution.precision] * math.sqrt(len(plan.layers) / 4), LIMITS["fp8"] * execution.fp8)
    return [compare(_subject(execution), actual, expected, limit, floor), _check_adam(optimizer)]


def _results(plan: Plan, execution: Execution, micro_batch: int) -> tuple[dict[str, Tensor], Optimizer]:
    """The loss and the unsharded gradients. The weights stay as they are."""
    parallel, rank = execution.parallel, parallel_state.get_data_parallel_rank()
    count = 2 * parallel.pp
    samples = small_samples(parallel, range(rank * count, (rank + 1) * count))
    chunks = build_chunks(plan, execution, len(samples[0].tokens), SteadyWeights(plan.model))
    trainer = Trainer(chunks, OPTIM, micro_batch)
    for _ in range(2):  # reduction overlaps from the second step on
        result = trainer.step(samples, lr=0.0)

    shapes = {key: shape for key, shape in tensor_shapes(plan.model, plan.streams).items() if is_trained(key)}
    sizes = [math.prod(shape) for shape in shapes.values()]
    joined = torch.zeros(sum(sizes), device=world.device())
    whole = {key: flat.view(shapes[key]) for key, flat in zip(shapes, joined.split(sizes), strict=True)}
    for state in trainer.optimizer.owned():
        placement = placement_of(state.parameter)
        if state.master.grad is not None and not placement.duplicate:
            for tensor_slice, values in placement.slices(state.master.grad, state.start):
                whole[tensor_slice.key][tensor_slice.box] = values
    dist.all_reduce(joined)
    gradients = {f"the gradient of {key}": value for key, value in whole.items()}
    return {"the loss": torch.tensor(result.loss, device=world.device()), **gradients}, trainer.optimizer


@torch.no_grad()
def _check_adam(optimizer: Optimizer) -> Finding:
    """An update from state set as a resume sets it, against AdamW's formula. It uses the gradients in place."""
    optimizer.set_steps_taken(STEPS_BEFORE)
    nothing = torch.zeros(0, device=world.device())  # among many ranks, some own no part of so small a model
    states, expected = list(optimizer.owned()), [nothing]
    for state in states:
        assert state.master.grad is not None
        first, second = state.state["exp_avg"].fill_(0.01), state.state["exp_avg_sq"].fill_(0.001)
        mean = torch.lerp(state.master.grad, first, OPTIM.beta1) / (1 - OPTIM.beta1 ** (STEPS_BEFORE + 1))
        square = torch.lerp(state.master.grad**2, second, OPTIM.beta2) / (1 - OPTIM.beta2 ** (STEPS_BEFORE + 1))
        decay = OPTIM.weight_decay if state.parameter.dim() > 1 else 0.0
        expected.append(mean / (square.sqrt() + OPTIM.eps) + decay * state.master)
    masters = [nothing, *(state.master for state in states)]
    before = torch.cat(masters)
    optimizer.step(LR, gradient_norm=0.0)
    update = (before - torch.cat(masters)) / LR
    return compare(optimizer.name, {"the update": update}, {"the update": torch.cat(expected)}, 1e-3)
