"""Writing a Megatron distributed checkpoint so that it is seen only when complete."""

import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path

import torch.distributed as dist
import yaml

from hdtrain import attempt
from hdtrain.background import Background
from hdtrain.checkpoint.files import (
    SavedSlice,
    TensorFile,
    frozen_files,
    link_files,
    on_host,
    write_file,
    write_indexes,
)
from hdtrain.checkpoint.manifest import (
    FROZEN,
    PARTIAL,
    PIN,
    TOKENIZER,
    Manifest,
    checkpoint_name,
    checkpoint_step,
    checkpoints,
    checksum,
)
from hdtrain.checkpoint.reader import Checkpoint
from hdtrain.checkpoint.retention import kept_steps, manifests_in
from hdtrain.config.durability import CheckpointConfig
from hdtrain.config.redaction import redacted
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.distributed import world
from hdtrain.errors import UserError, require
from hdtrain.files import size_in_words, sync

log = logging.getLogger(__name__)

LAST_CHANCE_SECONDS = 10.0  # what a failing run gives the save in progress


class CheckpointWriter:
    """Saves the checkpoints of one stage in the background, one at a time. Every rank calls it alike."""

    def __init__(self, stage_folder: Path, tokenizer: Tokenizer | None, policy: CheckpointConfig) -> None:
        self._folder, self._tokenizer, self._policy = stage_folder, tokenizer, policy
        self._partial, self._frozen = stage_folder / PARTIAL, stage_folder / ".frozen"
        self._frozen_files: list[TensorFile] = []
        self._group = world.background_group()
        self._thread = Background("checkpoint")
        self._pruned = False
        self._suffix = ""  # of the checkpoint being written
        self.is_writing = False

    @property
    def failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return self._thread.error is not None

    def write_frozen(self, slices: Iterable[SavedSlice]) -> None:
        """What all later checkpoints hold beside their own slices. It returns once that is on disk."""

        def write_own() -> TensorFile | None:
            copies = on_host(slices)
            first = list(islice(copies, 1))
            return (
                write_file(self._frozen / f"{FROZEN}{dist.get_rank()}.distcp", chain(first, copies)) if first else None
            )

        self._replace_frozen(lambda: list(filter(None, world.together(write_own))))

    def take_frozen_from(self, checkpoint: Checkpoint) -> None:
        """In place of `write_frozen`, where a checkpoint has the very same."""

        def link() -> list[TensorFile]:
            link_files(files := frozen_files(checkpoint), checkpoint.folder, self._frozen)
            return files

        self._replace_frozen(lambda: world.on_first_rank(link))

    def _replace_frozen(self, make: Callable[[], list[TensorFile]]) -> None:
        self.wait()
        world.on_first_rank(self._remove_frozen)  # a killed run may have left links, which must not be written through
        try:
            self._frozen_files = make()
        except OSError as error:
            world.on_first_rank(self._remove_frozen)
            raise self._failure(error) from None

    def _remove_frozen(self) -> None:
        if self._frozen.exists():
            shutil.rmtree(self._frozen)

    def save(self, slices: Iterable[SavedSlice], manifest: Manifest, *, in_background: bool = True) -> None:
        """In the background, it returns once the state is copied to the host. Else it copies one slice at a time."""
        self.wait()
        progress = replace(manifest.progress, changes=redacted(manifest.progress.changes))
        manifest = replace(manifest, config=redacted(manifest.config), progress=progress)
        copies = list(on_host(slices)) if in_background else on_host(slices)
        try:
            world.on_first_rank(lambda: self._begin(manifest))
        except OSError as error:
            raise self._failure(error) from None
        self.is_writing = True
        self._thread.submit(lambda: self._write(copies, manifest))
        self._pruned = False
        if not in_background:
            self.wait()

    def prune(self) -> None:
        """Removes the checkpoints that the policy does not keep, once the last save is complete."""
        if not self._pruned and dist.get_rank() == 0:
            self._thread.submit(self._prune)
        self._pruned = True

    def wait(self) -> None:
        """Returns when the last save is complete, or raises its error."""
        self._thread.wait()
        if (error := self._thread.error) is not None:
            raise self._failure(error) from None

    def close(self) -> None:
        if self._thread.close(LAST_CHANCE_SECONDS) and dist.get_rank() == 0:
            shutil.rmtree(self._frozen, ignore_errors=True)

    def _begin(self, manifest: Manifest) -> None:
        # Alone in a folder that was lost, it would pass for another run, and stand in the way of the restore.
        self._suffix = ".rescued" if self._policy.mirror and not self._folder.exists() else ""
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)
        resolved = yaml.safe_dump(asdict(manifest.config), sort_keys=False, allow_unicode=True)
        (self._partial / "config.yaml").write_text(resolved, encoding="utf-8")
        if self._tokenizer is not None:
            self._tokenizer.save(self._partial / TOKENIZER)

    def _write(self, slices: Iterable[SavedSlice], manifest: Manifest) -> None:
        path = self._partial / f"__{dist.get_rank()}_0.distcp"
        written = world.together(lambda: write_file(path, slices), self._group)
        world.on_first_rank(lambda: self._publish(manifest, written), self._group)
        self.is_writing = False

    def _publish(self, manifest: Manifest, written: list[TensorFile]) -> None:
        require(
            all((self._partial / file.name).exists() for file in written),
            f"Rank 0 cannot see what other ranks wrote in {self._folder}. Put run.dir on a shared file system.",
        )
        link_files(self._frozen_files, self._frozen, self._partial)
        written = written + self._frozen_files
        files = {file.name: file.checksum for file in written}
        write_indexes(self._partial, (file.chunks for file in written))
        small = [path for path in self._partial.rglob("*") if path.suffix != ".distcp"]
        # config.yaml is a copy for people: nothing reads it, so an edit does no damage.
        checked = [path for path in small if path.is_file() and path.name != "config.yaml"]
        files |= {str(path.relative_to(self._partial)): checksum(path) for path in checked}
        replace(manifest, files=files).write(self._partial)
        for path in (*small, *self._partial.glob("*.json"), self._partial):
            sync(path)
        final = self._folder / (checkpoint_name(manifest.progress.step) + self._suffix)
        self._partial.rename(final)
        sync(self._folder)
        attempt.note_checkpoint(final)
        log.info("Saved %s", final)

    def _prune(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)  # a killed run may have left one
        saved = manifests_in(self._folder)
        spare = saved.keys() - kept_steps(saved, self._policy)
        for old in checkpoints(self._folder):
            if checkpoint_step(old) in spare and not (self._policy.mirror and (old / PIN).exists()):
                # Renamed first, so that a kill during the removal leaves nothing that passes for a checkpoint.
                with suppress(FileNotFoundError):  # the mirror removes what it had pinned
                    shutil.rmtree(old.rename(self._partial), ignore_errors=True)

    def _failure(self, error: BaseException) -> BaseException:
        """The error to raise: a fault of the disk in plain words, anything else as it is."""
        if not isinstance(error, OSError):
            return error
        free = size_in_words(shutil.disk_usage(self._folder).free)
        if dist.get_rank() == 0:
            shutil.rmtree(self._partial, ignore_errors=True)
        failure = UserError(
            f"Cannot save a checkpoint in {self._folder}: {error.strerror or error} ({free} free). Earlier "
            "checkpoints are intact. Make room, and the same command goes on from the newest."
        )
        return attempt.blamed(
            failure, "error" if attempt.is_transient(error) else "mistake", attempt.blame_for(error).ranks
        )
