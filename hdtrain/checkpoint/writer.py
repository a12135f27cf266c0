"""Writing a Megatron distributed checkpoint so that it is seen only when whole."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import yaml
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
from torch import Tensor

from hdtrain.background import Background
from hdtrain.checkpoint.manifest import TOKENIZER, Manifest, checkpoint_name, checkpoints, checksum
from hdtrain.config.durability import CheckpointConfig
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.engine import world
from hdtrain.engine.saving import DeferredSave
from hdtrain.errors import UserError, require
from hdtrain.model.placement import Block

log = logging.getLogger(__name__)
logging.getLogger("c10d-NullHandler-dcp_logger").setLevel(logging.WARNING)  # else two records for each tensor saved

LAST_CHANCE_SECONDS = 10.0  # what a failing run gives the save in progress


def _snapshot(prefix: str, block: Block, values: Tensor) -> dist_checkpointing.ShardedTensor:
    copy = values.to("cpu", copy=True)
    return dist_checkpointing.ShardedTensor(
        prefix + block.key, copy, copy.dtype, block.size, block.shape, block.offset, axis_fragmentations=None
    )


class CheckpointWriter:
    """Saves the checkpoints of one stage in the background, one at a time. Every rank calls it alike."""

    def __init__(self, stage_folder: Path, tokenizer: Tokenizer | None, policy: CheckpointConfig) -> None:
        self._folder, self._tokenizer, self._policy = stage_folder, tokenizer, policy
        self._partial = stage_folder / ".partial"
        self._group = world.background_group()
        self._thread = Background("checkpoint")
        self._pruned = False

    @property
    def failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return self._thread.error is not None

    def save(self, pieces: Iterable[tuple[str, Block, Tensor]], manifest: Manifest) -> None:
        """Returns once the state is copied to the host."""
        self.wait()
        sharded = {str(index): _snapshot(*piece) for index, piece in enumerate(pieces)}
        strategy = DeferredSave()
        try:
            world.on_first_rank(lambda: self._begin(manifest))
            # torch checks that the blocks tile each tensor; Megatron's check cannot, as they are uneven.
            dist_checkpointing.save(sharded, str(self._partial), strategy, validate_access_integrity=False)
        except (OSError, RuntimeError) as error:
            raise self._failure(error) from None
        self._thread.submit(lambda: self._write(strategy.state, manifest))
        self._pruned = False

    def prune(self) -> None:
        """Removes all but the milestones and the newest checkpoints, once the last save is whole."""
        if not self._pruned and dist.get_rank() == 0:
            self._thread.submit(self._prune)
        self._pruned = True

    def wait(self) -> None:
        """Returns when the last save is whole, or raises its error."""
        self._thread.wait()
        if (error := self._thread.error) is not None:
            raise self._failure(error) from None

    def close(self) -> None:
        self._thread.close(LAST_CHANCE_SECONDS)

    def _begin(self, manifest: Manifest) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)
        resolved = yaml.safe_dump(asdict(manifest.config), sort_keys=False, allow_unicode=True)
        (self._partial / "config.yaml").write_text(resolved, encoding="utf-8")
        if self._tokenizer is not None:
            self._tokenizer.save(self._partial / TOKENIZER)

    def _write(self, state: dict[str, Any], manifest: Manifest) -> None:
        dcp.save(
            state,
            storage_writer=dcp.FileSystemWriter(self._partial, per_thread_copy_ahead=0),
            planner=MCoreSavePlanner(flatten_state_dict=False),
            process_group=self._group,
        )
        own = f"__{dist.get_rank()}_*.distcp"
        sums = world.together(lambda: {path.name: checksum(path) for path in self._partial.glob(own)}, self._group)
        files = {name: value for of_rank in sums for name, value in of_rank.items()}
        world.on_first_rank(lambda: self._publish(manifest, files), self._group)

    def _publish(self, manifest: Manifest, files: dict[str, str]) -> None:
        require(
            all((self._partial / name).exists() for name in files),
            f"Rank 0 cannot see what other ranks wrote in {self._folder}. Put run.dir on a shared file system.",
        )
        small = [path for path in self._partial.rglob("*") if path.suffix != ".distcp"]
        # config.yaml is a copy for people: nothing reads it, so an edit does no damage.
        checked = [path for path in small if path.is_file() and path.name != "config.yaml"]
        files |= {str(path.relative_to(self._partial)): checksum(path) for path in checked}
        replace(manifest, files=files).write(self._partial)
        for path in (*small, *self._partial.glob("*.json"), self._partial):
            _sync(path)
        final = self._folder / checkpoint_name(manifest.progress.step)
        self._partial.rename(final)
        _sync(self._folder)
        log.info("Saved %s", final)

    def _prune(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)  # a killed run may have left one
        for old in checkpoints(self._folder)[: -self._policy.keep]:
            if not self._is_milestone(old):
                # Renamed first, so that a kill during the removal leaves nothing that passes for a checkpoint.
                shutil.rmtree(old.rename(self._partial), ignore_errors=True)

    def _is_milestone(self, folder: Path) -> bool:
        """By today's keys, or by those that it was saved with. So is the end of a stage that was later extended."""
        try:
            saved = Manifest.read(folder)
        except (UserError, OSError):
            return self._policy.is_milestone(int(folder.name.removeprefix("step_")))
        return saved.finished or any(
            each.is_milestone(saved.progress.step) for each in (self._policy, saved.config.checkpoint)
        )

    def _failure(self, error: BaseException) -> BaseException:
        """The error to raise: a fault of the disk in plain words, anything else as it is."""
        if isinstance(error, dcp.CheckpointException):
            error = next(iter(error.failures.values()))[0]
        # torch's archive writer hides the system's error behind one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) and "unexpected pos" not in str(error):
            return error
        reason = cause.strerror if isinstance(cause, OSError) else "a write was cut short, as on a full disk"
        free = shutil.disk_usage(self._folder).free / 2**30
        if dist.get_rank() == 0:
            shutil.rmtree(self._partial, ignore_errors=True)
        return UserError(
            f"Cannot save a checkpoint in {self._folder}: {reason} ({free:.1f} GiB free). Earlier checkpoints are "
            "whole. Make room, and the same command goes on from the newest."
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
