"""What is left to do in a run folder."""

from collections.abc import Sequence
from dataclasses import dataclass

from hdtrain.checkpoint.manifest import DamagedCheckpoint, checkpoints, newest_manifest, stage_folder
from hdtrain.checkpoint.rollbacks import require_settled
from hdtrain.config.schema import Config
from hdtrain.errors import require
from hdtrain.training.changes import Changes, changed_keys, changed_training, check_same_run, learning_rate_note, listed


@dataclass(frozen=True)
class ResumePlan:
    to_run: list[Config]
    notes: list[str]  # a line for each stage
    step: int = 0  # that the first to run has reached

    @property
    def work(self) -> list[tuple[Config, int]]:
        """The stages to run, with the steps that each has left."""
        return [(config, config.steps - self.step * (at == 0)) for at, config in enumerate(self.to_run)]


def make_resume_plan(stages: Sequence[Config]) -> ResumePlan:
    """Goes on from the last stage that has a checkpoint: those before it may have been deleted."""
    require_settled(stage_folder(stages[-1]).parent)
    started = [at for at, config in enumerate(stages) if checkpoints(stage_folder(config))]
    if not started:
        return ResumePlan(list(stages), [_fresh(config) for config in stages])
    at = started[-1]
    config, name, later = stages[at], stages[at].stage.name, list(stages[at + 1 :])
    saved = newest_manifest(stage_folder(config))
    step, changes = saved.progress.step, changed_training(saved.config, config)
    notes = [
        f"{earlier.stage.name}: skipped, as {name} has begun{_unapplied(_missed(earlier))}" for earlier in stages[:at]
    ]

    # A finished stage reopens only as the target, for a larger budget.
    if saved.finished and (later or config.steps <= step):
        check_same_run(saved.config, config, same_stage=not later)
        require(
            later or not changes,
            f"{stage_folder(config)} is finished, so these changes would have no effect: {listed(changes)}. "
            "Raise its budget to train on with them, or choose a new run.dir.",
        )
        unapplied = changes if later else changed_keys(saved.config, config)
        notes.append(f"{name}: finished at step {step}{_unapplied(unapplied)}")
        fresh = [_fresh(config) for config in later]
        if later and later[0].schedule_offset:
            fresh[0] += learning_rate_note(saved.config, later[0], step)
        return ResumePlan(later, notes + fresh)

    check_same_run(saved.config, config, same_stage=True)
    require(
        config.steps > step,
        f"{stage_folder(config)} is at step {step}, so its budget cannot be cut to {config.steps} steps. "
        "Give a larger one, or none to keep the run's.",
    )
    if saved.finished:
        _check_nothing_grew(config)
    changed, jump = listed(changed_keys(saved.config, config)), learning_rate_note(saved.config, config, step)
    notes.append(f"{name}: resumes at step {step} of {config.steps}" + (changed and f", now with {changed}") + jump)
    return ResumePlan([config, *later], notes + [_fresh(config) for config in later], step)


def _missed(config: Config) -> Changes:
    """What a stage that the run has left behind was trained without, if its folder still says."""
    try:
        return changed_training(newest_manifest(stage_folder(config)).config, config)
    except DamagedCheckpoint:
        return {}


def _unapplied(changes: Changes) -> str:
    return f"; it stays as it was, without {listed(changes)}" if changes else ""


def _fresh(config: Config) -> str:
    return (
        f"{config.stage.name}: to run, n={config.stage.streams}, {config.steps:,} steps "
        f"({config.steps * config.step_tokens:,} tokens), peak learning rate {config.peak_lr:.3g}"
    )


def _check_nothing_grew(config: Config) -> None:
    folder = stage_folder(config)
    for other in folder.parent.iterdir():
        if other != folder and checkpoints(other):
            require(
                newest_manifest(other).config.stage.streams <= config.stage.streams,
                f"{folder} is finished and {other.name} came after it, so it cannot be extended to {config.steps} "
                f"steps. Train on in a new run.dir, with init.checkpoint={folder}.",
            )
