"""Which steps are skipped, and when skipping must end. All the state is in `Progress`, so it resumes exactly."""

import json
import logging
import math
from dataclasses import asdict, replace
from itertools import takewhile
from statistics import median

from hdtrain.checkpoint.manifest import Progress, checkpoint_step, checkpoints, stage_folder
from hdtrain.checkpoint.migrations import stored_config
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.errors import UserError
from hdtrain.files import write_whole
from hdtrain.hf.config import read_json
from hdtrain.step.trainer import StepResult
from hdtrain.training.changes import changed_keys

log = logging.getLogger(__name__)

DIVERGED, DIVERGED_VERSION = "diverged.json", 2  # the settings of 1 are those of checkpoint format 2
SKIP_WINDOW, ALWAYS_TOLERATED = 500, 2  # steps


class Diverged(UserError):
    pass


def largest_norm(config: Config, progress: Progress) -> float:
    """A gradient norm above this is a spike."""
    factor, window = config.failures.spike_factor, config.failures.spike_window
    if factor is None or len(progress.recent_norms) < window:
        return math.inf
    return factor * median(progress.recent_norms[-window:]) or math.inf


def judge(config: Config, progress: Progress, result: StepResult) -> Progress:
    """Adds the outcome of step `progress.step`."""
    where = f"{config.stage.name} step {progress.step} is skipped"
    recent = [step for step in progress.skipped if step > progress.step - SKIP_WINDOW]
    progress = replace(progress, skipped=recent if result.applied else [*recent, progress.step])
    if not result.finite:
        log.warning("%s: its loss is %.4g and its gradient norm %.4g.", where, result.loss, result.grad_norm)
        return replace(progress, non_finite_in_a_row=progress.non_finite_in_a_row + 1)
    if not result.applied:
        limit = largest_norm(config, progress)
        log.warning("%s: its gradient norm %.4g is a spike, above %.4g.", where, result.grad_norm, limit)
    # Spikes count too: a lasting rise then moves the median, and is not skipped for ever.
    norms = [*progress.recent_norms, result.grad_norm][-config.failures.spike_window :]
    return replace(progress, non_finite_in_a_row=0, recent_norms=norms)


def divergence(config: Config, progress: Progress, valid_loss: float) -> str | None:
    """Why the stage can neither go on nor count as finished, if so."""
    if progress.non_finite_in_a_row >= config.failures.most_in_a_row:
        return f"{progress.non_finite_in_a_row} steps in a row were not finite (failures.most_in_a_row)"
    skipped, share = len(progress.skipped), config.failures.most_skipped
    if skipped > max(ALWAYS_TOLERATED, share * min(config.steps, SKIP_WINDOW)) or skipped == config.steps:
        return f"{skipped} of its last {min(progress.step, SKIP_WINDOW)} steps were skipped (failures.most_skipped)"
    if progress.step == config.steps and not math.isfinite(valid_loss):
        return f"its final validation loss is {valid_loss}"
    return None


def diverged(config: Config, progress: Progress, symptom: str) -> Diverged:
    found = checkpoints(stage_folder(config))
    kept, remedy = ", ".join(folder.name for folder in found) or "none yet", "Go on"
    earlier = list(takewhile(lambda name: name != config.stage.name, config.chain.steps))
    if last := found or (earlier and checkpoints(stage_folder(config).with_name(earlier[-1]))):
        remedy = (
            f"`hdtrain preview` with the same keys and --step shows a batch. `hdtrain rollback {last[-1].parent} "
            f"--to {checkpoint_step(last[-1])} --skip N`, or to an earlier step, leaves out the N after it. Or go on"
        )
    return Diverged(
        f"{config.stage.name} stops at step {progress.step}, as {symptom}. Its checkpoints are untouched: {kept}. "
        f"{remedy} with a lower optim.lr or with failures.spike_factor."
    )


def record_divergence(config: Config, progress: Progress, symptom: str) -> None:
    settings = asdict(redacted(config))
    values = {"version": DIVERGED_VERSION, "step": progress.step, "symptom": symptom, "config": settings}
    write_whole(stage_folder(config) / DIVERGED, json.dumps(values, indent=1) + "\n")


def recorded_divergence(*stages: Config) -> str | None:
    """How one of the stages ended, if it diverged when it last ran and had these very settings."""
    return next(filter(None, map(_recorded_divergence, stages)), None)


def _recorded_divergence(config: Config) -> str | None:
    if not (path := stage_folder(config) / DIVERGED).is_file():
        return None
    values = read_json(path)
    if changed_keys(stored_config(values["config"]), config):
        return None
    return f"at step {values['step']}, {values['symptom']}"
