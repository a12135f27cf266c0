"""What a trial will cost, said before it starts."""

import os
from collections.abc import Iterator, Sequence

from hdtrain.engine import speed
from hdtrain.engine.settings import execution_of
from hdtrain.planner.hardware import Hardware
from hdtrain.trial.arms import Arm, TrialRun

ASSUMED_MFU = 0.4


def describe_cost(arms: Sequence[Arm], unfinished: Sequence[TrialRun], on_cluster: bool) -> Iterator[str]:
    for arm in arms:
        config, seeds = arm.first.config, len(arm.runs)
        yield (
            f"{arm.name}: n={config.stage.streams}, {config.steps:,} steps ({config.steps * config.step_tokens:,} "
            f"tokens) at a peak learning rate of {config.peak_lr:.3g}; {arm.first.flops:.2e} FLOPs"
            + (f" for each of {seeds} seeds" if seeds > 1 else "")
        )
    if not unfinished:
        return
    flops, config = sum(map(_with_validation, unfinished)), unfinished[0].config
    if on_cluster and config.cluster.gpus_per_node:
        time = f"{flops / (Hardware.tflops * 1e12) / 3600:,.1f} GPU-hours at {Hardware.tflops:g} TFLOP/s"
    else:
        peak = (config.train.peak_tflops or 0) * 1e12 or speed.matmul_rate(execution_of(config).dtype)
        minutes = flops / (ASSUMED_MFU * peak * int(os.environ.get("WORLD_SIZE", 1))) / 60
        time = f"{minutes:,.0f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
        time += f" here, at an assumed MFU of {ASSUMED_MFU:.0%}"
    yield f"{len(unfinished)} runs are not finished. In full they take {flops:.2e} FLOPs with validation: about {time}."


def _with_validation(run: TrialRun) -> float:
    config = run.config
    validations = 2 + -(-config.steps // (config.train.valid_every or config.steps))  # two are at the expansion
    sequences = validations * config.data.valid_sequences * (1 + len(config.data.valid_sets))
    return run.flops * (1 + sequences / 3 / (config.steps * config.train.global_batch))
