"""Taking a run back to one of its checkpoints. What came after is set aside, and nothing is deleted."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from hdtrain.checkpoint.lock import LOCK, RunLock
from hdtrain.checkpoint.manifest import (
    MANIFEST,
    Manifest,
    Progress,
    checkpoint_name,
    checkpoint_step,
    checkpoints,
    damage,
)
from hdtrain.checkpoint.retention import manifests_in
from hdtrain.checkpoint.rollbacks import ASIDE, Rollback, left_out, read_rollbacks, skips, write_rollbacks
from hdtrain.config.convert import flatten
from hdtrain.data.loader.gaps import passed, stretches
from hdtrain.errors import UserError, require
from hdtrain.files import sync, write_whole
from hdtrain.run.mirroring import follow_rollback
from hdtrain.run.restore import restore_step
from hdtrain.training.batches import reading_at
from hdtrain.training.changes import changed_training, listed
from hdtrain.training.guard import DIVERGED
from hdtrain.training.monitoring.metrics import DETAILS, keep_lines_to, whole_lines

log = logging.getLogger(__name__)

_LINES = ("metrics.jsonl", DETAILS)


def stage_in_run(name: Path) -> Path:
    """The stage's folder, by a path whose parent is the run's."""
    folder = Path(os.path.abspath(name.expanduser()))
    require(folder.is_dir(), f"{name} is no folder. Name that of a stage, such as runs/default/hd4.")
    if folder.is_symlink() and not (folder.parent / LOCK).exists():  # else the run keeps that stage on another disk
        folder = folder.resolve()
    require(not (folder / MANIFEST).exists(), f"{name} is a checkpoint. Name its stage, {folder.parent}, and its step.")
    if stages := sorted(str(stage) for stage in folder.iterdir() if checkpoints(stage) and not _is_stage(folder)):
        raise UserError(f"{name} is a run. Name one of its stages: {', '.join(stages)}.")
    require(_is_stage(folder), f"{name} is no stage of a run: it has neither checkpoints nor metrics.")
    return folder


def _is_stage(folder: Path) -> bool:
    return bool(checkpoints(folder) or any(folder.glob(f"{ASIDE}*")) or (folder / _LINES[0]).exists())


def roll_back(folder: Path, step: int, batches: int | None) -> None:
    """The record is written first. Until it says that all is set aside, no run starts, and this goes on with that."""
    run_dir, lock = folder.parent, RunLock(folder.parent)
    with ExitStack() as held:
        held.callback(lock.release)
        lock.acquire("Stop that run first.")
        record = _settled(run_dir, read_rollbacks(run_dir))
        restore_step(folder, step)
        saved = _intact_manifest(folder, step)
        aside = (path.name.removeprefix(ASIDE) for path in run_dir.glob(f"*/{ASIDE}*"))
        number = 1 + max([0, *(each.number for each in record), *map(int, filter(str.isdecimal, aside))])
        new = Rollback(number, folder.name, step, _later_stages(run_dir, saved), passed(saved.progress.data))
        earlier = next((each for each in skips(record, saved.config) if each.point == new.point), None)
        if batches is not None and batches != (earlier.batches if earlier else 0):
            others = left_out([each for each in skips(record, saved.config) if each is not earlier])
            places = stretches(new.start, _sequences_in(batches, folder, saved, new.later), others)
            new = replace(new, batches=batches, end=max((each.stop for each in places), default=new.start))
        _name_later_changes(folder, saved)
        if new.batches is not None or any(any(_undone(run_dir / name, new)) for name in (new.stage, *new.later)):
            write_rollbacks(run_dir, [*record, new])
            record = _settled(run_dir, [*record, new])
        follow_rollback(run_dir)
    for each in skips(record, saved.config):
        if each.start >= new.start:
            again = " That was so before: for more, raise --skip." * (each.point == new.point and each.number < number)
            log.info("Training leaves out %s.%s", each.skipped, again)
    log.info("The run's own train or submit command goes on from %s.", folder / checkpoint_name(step))


def _intact_manifest(folder: Path, step: int) -> Manifest:
    steps = list(map(checkpoint_step, checkpoints(folder)))
    if step not in steps:
        others = {other.name: checkpoints(other) for other in sorted(folder.parent.iterdir()) if other != folder}
        lists = {folder.name: steps} | {name: list(map(checkpoint_step, own)) for name, own in others.items() if own}
        there = "; ".join(f"{name} has {', '.join(map(str, own)) or 'none'}" for name, own in lists.items())
        raise UserError(f"{folder} has no checkpoint of step {step}. Choose a stage and a step that has one: {there}.")
    checkpoint = folder / checkpoint_name(step)
    saved = Manifest.read(checkpoint)
    require(
        saved.config.stage.name == folder.name,
        f"{folder} is a copy of the stage {saved.config.stage.name}. Name the stage itself.",
    )
    problem = damage(checkpoint)
    require(not problem, f"{problem} Choose another of the steps {', '.join(map(str, steps))}.")
    return saved


def _later_stages(run_dir: Path, saved: Manifest) -> list[str]:
    """Those that its chain had planned, and those that a later command added."""
    stage, planned = saved.config.stage, list(saved.config.chain.steps)
    later = dict.fromkeys(planned[planned.index(stage.name) + 1 :] if stage.name in planned else ())
    for folder in sorted(filter(Path.is_dir, run_dir.iterdir())):
        own = [each for each in manifests_in(folder).values() if each and each.config.stage.name == folder.name]
        streams = [*(each.config.stage.streams for each in own), *map(int, re.findall(r"^hd(\d+)$", folder.name))]
        has_grown = max(streams, default=0) > stage.streams and not stage.keep_streams  # such a stage is a side branch
        if has_grown or (folder.name != stage.name and any(_descends(each.progress, saved) for each in own)):
            later[folder.name] = None
    return list(later)


def _descends(other: Progress, saved: Manifest) -> bool:
    """Whether that stage began from `saved`, or from what came after it."""
    ancestors = [each["name"] for each in (other.lineage or {}).get("stages", ())]
    return saved.config.stage.name in ancestors and other.total_tokens - other.tokens >= saved.progress.total_tokens


def _sequences_in(batches: int, folder: Path, saved: Manifest, later: Sequence[str]) -> int:
    """Each batch has the size that it was trained with, as far as a checkpoint says."""
    count, size, step = 0, saved.config.train.global_batch, saved.progress.step
    for name in (folder.name, *later):
        if newest := _newest(folder.with_name(name)):
            for each in range(step + 1, newest.config.steps + 1)[:batches]:
                reading = reading_at(newest.progress, each)
                size = reading.global_batch if reading else newest.config.train.global_batch
                count, batches = count + size, batches - 1
        else:
            size = flatten(saved.config.stages.get(name, {})).get("train.global_batch", size)
            break
        step = 0
    return count + batches * size


def _newest(folder: Path) -> Manifest | None:
    return next(filter(None, reversed(manifests_in(folder).values())), None)


def _name_later_changes(folder: Path, saved: Manifest) -> None:
    if changes := changed_training(saved.config, (_newest(folder) or saved).config):
        log.warning("After that step the run changed %s. To keep that, the command must say so.", listed(changes))


def _undone(folder: Path, rollback: Rollback) -> tuple[list[Path], list[Path]]:
    """What moves whole, and the files that lose lines."""
    moved = [path for path in checkpoints(folder) if rollback.covers(folder.name, checkpoint_step(path))]
    if moved or folder.name in rollback.later:
        moved += folder.glob("expert_load.json")  # of the last save
    moved += folder.glob(DIVERGED)
    lines = [path for name in _LINES if (path := folder / name).is_file()]
    if folder.name in rollback.later:
        return [*lines, *folder.glob("expansion.json"), *moved], []
    return moved, [path for path in lines if any(line["step"] > rollback.step for line in whole_lines(path))]


def _settled(run_dir: Path, record: list[Rollback]) -> list[Rollback]:
    if not record or (last := record[-1]).done:
        return record
    for name in (*reversed(last.later), last.stage):
        _set_aside(run_dir / name, last)
    write_rollbacks(run_dir, record := [*record[:-1], replace(last, done=True)])
    return record


def _set_aside(folder: Path, rollback: Rollback) -> None:
    (moved, cut), aside = _undone(folder, rollback), folder / rollback.aside
    if not (moved or cut):
        return
    aside.mkdir(exist_ok=True)
    for path in cut:
        write_whole(aside / path.name, path.read_bytes())
        sync(aside)
        keep_lines_to(path, rollback.step)
    for path in reversed(moved):
        path.rename(aside / path.name)
    sync(aside)
    sync(folder)
    log.info("Set aside in %s: %s.", aside, ", ".join(sorted(path.name for path in aside.iterdir())))
