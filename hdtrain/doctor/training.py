"""One training step of a small model with the fast kernels and libraries, against the same step without them.

The two differ in their micro-batch too, so that accumulation is checked even where no library is installed.
"""

import math
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.config.lora import LoRAConfig
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config, OptimConfig, ParallelConfig
from hdtrain.distributed import world
from hdtrain.distributed.placement import placement_of
from hdtrain.distributed.settings import Execution
from hdtrain.doctor.finding import Finding, compare
from hdtrain.doctor.isolation import CheckRunner
from hdtrain.doctor.small_model import SteadyWeights, small_plan, small_samples
from hdtrain.method.plan import Plan
from hdtrain.optim.optimizer import Optimizer, StepCounts
from hdtrain.partition.dispatch import MOST_CHUNKS
from hdtrain.spec.recompute import Recomputation
from hdtrain.spec.tensors import tensor_specs
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer

# About three times what rounding gives over four layers. A misplaced weight gives 1 or more.
LIMITS = {"fp32": 1e-4, "bf16": 0.06, "fp8": 0.4}
OPTIM, LR, STEPS_BEFORE = OptimConfig(clip=0), 0.01, 4
LORA_RANK = 8


class Savings(NamedTuple):
    """The ways to save memory that run code of their own."""

    lora: bool = False
    offload: bool = False


NO_SAVINGS = Savings()


def run_training_check(
    runner: CheckRunner, execution: Execution, like: ModelConfig | None = None, savings: Savings = NO_SAVINGS
) -> list[Finding]:
    """On one rank, whatever the layout of `execution`."""
    alone = replace(execution, parallel=ParallelConfig(overlap=execution.parallel.overlap))
    return runner.run(_subject(execution, savings), _check_alone, alone, like, savings)


def _check_alone(execution: Execution, like: ModelConfig | None, savings: Savings) -> list[Finding]:
    with world.layout(execution.parallel):
        return check_training(execution, like, savings)


def _subject(execution: Execution, savings: Savings) -> str:
    return f"a training step on {execution.summary}{', with LoRA' * savings.lora}"


def check_training(
    execution: Execution, like: ModelConfig | None = None, savings: Savings = NO_SAVINGS
) -> list[Finding]:
    """Every rank calls this, inside `world.layout(execution.parallel)`."""
    parallel = replace(execution.parallel, split="even")
    chunks = 1 if execution.fp8 else MOST_CHUNKS  # as a large model's rows would travel
    execution = replace(execution, parallel=parallel, recompute=execution.recompute.condensed, least_chunks=chunks)
    plain = replace(
        execution,
        fp8=False,
        recompute=Recomputation(),
        parallel=replace(execution.parallel, overlap="off"),
        attention="torch",
        transformer_engine="off",
        fused_accumulation=False,
        fuse=False,
        grouped_experts=False,
        least_chunks=1,
    )
    plan = small_plan(execution.parallel, like)
    expected, _ = _results(plan, plain, 2, savings._replace(offload=False))
    actual, optimizer = _results(plan, execution, 1, savings)
    # Some gradients are zero but for rounding, such as those of experts without rows.
    norms = torch.stack([value.norm() for value in expected.values()]).tolist()
    floor = 0.1 * median_low([norm for norm in norms if norm] or [1.0])
    # A deep pipeline needs a deep model, and bf16's error grows with the depth. FP8's hardly does.
    limit = max(LIMITS[execution.precision] * math.sqrt(len(plan.layers) / 4), LIMITS["fp8"] * execution.fp8)
    return [compare(_subject(execution, savings), actual, expected, limit, floor), _check_adam(optimizer, savings)]


def _results(
    plan: Plan, execution: Execution, micro_batch: int, savings: Savings
) -> tuple[dict[str, Tensor], Optimizer]:
    """The loss and the unsharded gradients. The weights stay as they are."""
    parallel, rank = execution.parallel, parallel_state.get_data_parallel_rank()
    count = 2 * parallel.pp
    samples = small_samples(parallel, range(rank * count, (rank + 1) * count))
    trainable = Trainable.of(Config(model=plan.model, lora=LoRAConfig(rank=LORA_RANK * savings.lora)))
    specs = trainable.trained(tensor_specs(plan.model, plan.streams))
    chunks = build_chunks(plan, execution, len(samples[0].tokens), SteadyWeights(plan.model, specs), trainable.lora)
    trainer = Trainer(chunks, replace(OPTIM, offload=savings.offload), micro_batch, trainable=trainable)
    trainer.step(samples, lr=0.0)  # reduction overlaps from the second step on
    _spoil_stale_weights(trainer.optimizer)
    result = trainer.step(samples, lr=0.0)

    shapes = {key: spec.shape for key, spec in specs.items() if spec.trained}
    sizes = [math.prod(shape) for shape in shapes.values()]
    joined = torch.zeros(sum(sizes), device=world.device())
    whole = {key: flat.view(shapes[key]) for key, flat in zip(shapes, joined.split(sizes), strict=True)}
    for state in trainer.optimizer.owned():
        placement = placement_of(state.parameter)
        if not placement.duplicate:
            for tensor_slice, values in placement.slices(state.gradient, state.start):
                whole[tensor_slice.key][tensor_slice.box] = values
    dist.all_reduce(joined)
    gradients = {f"the gradient of {key}": value for key, value in whole.items()}
    return {"the loss": torch.tensor(result.loss, device=world.device()), **gradients}, trainer.optimizer


@torch.no_grad()
def _spoil_stale_weights(optimizer: Optimizer) -> None:
    """With overlap, other ranks' shards are yet to be gathered. At a rate of 0, an early read would not show."""
    own = [(shard.weight, shard.weight.clone()) for shard in optimizer.owned()]
    for chunk in (chunk for chunk in optimizer.wrapped if chunk.ddp_config.overlap_param_gather):
        for parameter in chunk.params_with_grad:
            parameter.fill_(math.nan)
    for weight, values in own:
        weight.copy_(values)


@torch.no_grad()
def _check_adam(optimizer: Optimizer, savings: Savings) -> Finding:
    """An update from state set as a resume sets it, against AdamW's formula. It uses the gradients in place."""
    optimizer.steps = StepCounts(STEPS_BEFORE)
    nothing = torch.zeros(0, device=world.device())  # among many ranks, some own no part of so small a model
    states, expected = list(optimizer.owned()), [nothing]
    for state in states:
        first = state.state["exp_avg"].fill_(0.01).to(world.device())
        second = state.state["exp_avg_sq"].fill_(0.001).to(world.device())
        mean = torch.lerp(state.gradient, first, OPTIM.beta1) / (1 - OPTIM.beta1 ** (STEPS_BEFORE + 1))
        square = torch.lerp(state.gradient**2, second, OPTIM.beta2) / (1 - OPTIM.beta2 ** (STEPS_BEFORE + 1))
        decay = OPTIM.weight_decay if state.parameter.dim() > 1 else 0.0
        expected.append(mean / (square.sqrt() + OPTIM.eps) + decay * state.master.to(world.device()))

    def masters() -> Tensor:
        return torch.cat([nothing, *(state.master.to(world.device()) for state in states)])

    before = masters()
    optimizer.step(LR, gradient_norm=0.0)
    subject = "torch's fused AdamW" + ", offloaded" * savings.offload
    return compare(subject, {"the update": (before - masters()) / LR}, {"the update": torch.cat(expected)}, 1e-3)
