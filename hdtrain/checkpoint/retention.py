"""Which of a stage's checkpoints pruning leaves, by their manifests alone."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hdtrain.checkpoint.manifest import Manifest, checkpoint_step, checkpoints
from hdtrain.config.durability import CheckpointConfig, Save
from hdtrain.errors import UserError


def kept_steps(saved: Mapping[int, Manifest | None], policy: CheckpointConfig) -> set[int]:
    """`saved` has each checkpoint's manifest by its step, or None for a damaged one."""
    saves = as_saves(saved, policy)
    newest = saved[saves[-1].step] if saves else None
    return {save.step for save in policy.kept(saves, is_finished=newest is not None and newest.finished)}


def as_saves(saved: Mapping[int, Manifest | None], policy: CheckpointConfig) -> list[Save]:
    """A milestone is one by today's keys or by its own. So is the end of a stage that was later extended."""

    def save(step: int, manifest: Manifest | None) -> Save:
        if manifest is None:
            return Save(step, 0, policy.is_milestone(step))
        is_milestone = manifest.finished or any(
            each.is_milestone(step) for each in (policy, manifest.config.checkpoint)
        )
        return Save(step, manifest.progress.seconds / 3600, is_milestone)

    return [save(step, saved[step]) for step in sorted(saved)]


def manifests_in(stage_folder: Path) -> dict[int, Manifest | None]:
    """None for a damaged one. One that the file system fails to give is left out, as it may be sound."""
    found: dict[int, Manifest | None] = {}
    for folder in checkpoints(stage_folder):
        with suppress(OSError):
            try:
                found[checkpoint_step(folder)] = Manifest.read(folder)
            except UserError:
                found[checkpoint_step(folder)] = None
    return found
