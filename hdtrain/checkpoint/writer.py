"""Writing a Megatron distributed checkpoint so that it is seen only when complete."""

import io
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from torch import Tensor

from hdtrain.background import Background
from hdtrain.checkpoint.index import Chunk, Index, packed, unpacked, write_index
from hdtrain.checkpoint.manifest import TOKENIZER, Manifest, checkpoint_name, checkpoint_step, checkpoints, checksum
from hdtrain.checkpoint.megatron_index import write_megatron_index
from hdtrain.config.durability import CheckpointConfig
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.engine import world
from hdtrain.errors import UserError, require
from hdtrain.model.placement import TensorSlice

log = logging.getLogger(__name__)

LAST_CHANCE_SECONDS = 10.0  # what a failing run gives the save in progress


SavedSlice = tuple[str, TensorSlice, Tensor]  # with its key's prefix


def write_slices(path: Path, slices: Iterable[SavedSlice]) -> list[Chunk]:
    """One after the other, each as `torch.save` writes it."""
    chunks = []
    with open(path, "wb") as file:
        for prefix, tensor_slice, values in slices:
            # torch's archive writer would hide the system's error behind one of its own.
            torch.save(values, archive := io.BytesIO())
            place = path.name, file.tell(), file.write(archive.getbuffer())
            dtype = str(values.dtype).removeprefix("torch.")
            chunks.append(
                Chunk(
                    prefix + tensor_slice.key, dtype, tensor_slice.shape, tensor_slice.offset, tensor_slice.size, *place
                )
            )
        file.flush()
        os.fsync(file.fileno())
    return chunks


def write_indexes(folder: Path, of_ranks: Iterable[bytes]) -> None:
    write_index(folder, chain.from_iterable(map(unpacked, of_ranks)))
    write_megatron_index(folder, Index(folder))


class CheckpointWriter:
    """Saves the checkpoints of one stage in the background, one at a time. Every rank calls it alike."""

    def __init__(self, stage_folder: Path, tokenizer: Tokenizer | None, policy: CheckpointConfig) -> None:
        self._folder, self._tokenizer, self._policy = stage_folder, tokenizer, policy
        self._partial = stage_folder / ".partial"
        self._group = world.background_group()
        self._thread = Background("checkpoint")
        self._pruned = False
        self.is_writing = False

    @property
    def failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return self._thread.error is not None

    def save(self, slices: Iterable[SavedSlice], manifest: Manifest) -> None:
        """Returns once the state is copied to the host."""
        self.wait()
        copies = [
            (prefix, tensor_slice, values.to("cpu", copy=True, memory_format=torch.contiguous_format))
            for prefix, tensor_slice, values in slices
        ]
        try:
            world.on_first_rank(lambda: self._begin(manifest))
        except OSError as error:
            raise self._failure(error) from None
        self.is_writing = True
        self._thread.submit(lambda: self._write(copies, manifest))
        self._pruned = False

    def prune(self) -> None:
        """Removes all but the milestones and the newest checkpoints, once the last save is complete."""
        if not self._pruned and dist.get_rank() == 0:
            self._thread.submit(self._prune)
        self._pruned = True

    def wait(self) -> None:
        """Returns when the last save is complete, or raises its error."""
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

    def _write(self, slices: list[SavedSlice], manifest: Manifest) -> None:
        def write_own() -> tuple[str, str, bytes]:
            self._partial.mkdir(parents=True, exist_ok=True)  # this machine may not see rank 0's yet, or ever
            path = self._partial / f"__{dist.get_rank()}_0.distcp"
            chunks = write_slices(path, slices)
            return path.name, checksum(path), packed(chunks)

        written = world.together(write_own, self._group)
        world.on_first_rank(lambda: self._publish(manifest, written), self._group)
        self.is_writing = False

    def _publish(self, manifest: Manifest, written: list[tuple[str, str, bytes]]) -> None:
        files = {name: value for name, value, _ in written}
        require(
            all((self._partial / name).exists() for name in files),
            f"Rank 0 cannot see what other ranks wrote in {self._folder}. Put run.dir on a shared file system.",
        )
        write_indexes(self._partial, (chunks for *_, chunks in written))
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
            return self._policy.is_milestone(checkpoint_step(folder))
        return saved.finished or any(
            each.is_milestone(saved.progress.step) for each in (self._policy, saved.config.checkpoint)
        )

    def _failure(self, error: BaseException) -> BaseException:
        """The error to raise: a fault of the disk in plain words, anything else as it is."""
        if not isinstance(error, OSError):
            return error
        free = shutil.disk_usage(self._folder).free / 2**30
        if dist.get_rank() == 0:
            shutil.rmtree(self._partial, ignore_errors=True)
        return UserError(
            f"Cannot save a checkpoint in {self._folder}: {error.strerror or error} ({free:.1f} GiB free). Earlier "
            "checkpoints are intact. Make room, and the same command goes on from the newest."
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
