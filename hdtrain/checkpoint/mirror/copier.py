"""Bringing a mirror up to its run's folder. It keeps no state that a kill could lose: each pass compares the two."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from hdtrain.checkpoint.manifest import BEGUN, FROZEN, MANIFEST, PIN, DamagedCheckpoint, checksum
from hdtrain.checkpoint.mirror import owner
from hdtrain.checkpoint.mirror.contents import REVOCABLE, RUN_RECORDS, STAGE_RECORDS, ahead, saved_in
from hdtrain.checkpoint.mirror.store import FOR_PEOPLE, Copy, MirrorStore, Saved
from hdtrain.checkpoint.retention import as_saves, kept_steps, manifests_in
from hdtrain.checkpoint.rollbacks import is_undone, read_rollbacks
from hdtrain.errors import UserError, require
from hdtrain.object_store.failures import StoreError

log = logging.getLogger(__name__)

FILES_AT_ONCE = 4


class Copier:
    """`tell` gets the name of the mirror's furthest whole copy, whenever that has been looked up."""

    def __init__(self, folder: Path, url: str, tell: Callable[[str | None], None] = lambda name: None) -> None:
        self._folder, self._url, self._tell = folder, url, tell
        self._stamps: dict[str, tuple[int, int] | None] = {}  # of the records, as they were sent
        self._damaged: set[bytes] = set()  # the manifests of local checkpoints
        self._is_backlogs_turn = False
        self.is_last_call = False  # no further checkpoint will come
        self.furthest: str | None = None
        self.sending: tuple[Saved, list[int]] | None = None  # with the sizes of its files that have arrived

    def follow(self) -> tuple[MirrorStore, list[Saved], list[Copy]]:
        """All but the copying of checkpoints: the claim, the records, and what a rollback undid."""
        local, rollbacks, store = saved_in(self._folder), read_rollbacks(self._folder), MirrorStore(self._url)
        copies = store.copies()
        is_claimed = owner.is_claimed(store, self._folder, local, copies)
        for copy in reversed(ahead([copy for copy in copies if copy.is_whole], self._folder, local, rollbacks)):
            raise UserError(
                f"It has {copy.name}, which is further than {self._folder}, so it stays as it is until the run gets "
                "there. To go on from that copy, stop the run and start it again."
            )
        if not is_claimed:
            owner.claim(store, self._folder)
        stages = dict.fromkeys(saved.stage for saved in local)
        for name in (*RUN_RECORDS, *(f"{stage}/{record}" for stage in stages for record in STAGE_RECORDS)):
            self._send_record(store, name)
        if undone := [copy for copy in copies if copy.is_published and is_undone(copy.manifest, rollbacks)]:
            for copy in undone:
                store.withdraw(copy)
            copies = store.copies()
        self.furthest = next((copy.name for copy in reversed(copies) if copy.is_whole), None)
        self._tell(self.furthest)
        return store, local, copies

    def copy_next(self) -> bool:
        """Returns whether there was anything to copy."""
        store, local, copies = self.follow()
        intact = [saved for saved in local if saved.text not in self._damaged]
        whole = [copy for copy in copies if copy.is_whole]
        missing = [saved for saved in _wanted(intact) if saved.text not in {copy.text for copy in whole}]
        if len(whole) == 1 and not self.is_last_call:  # the only copy is not taken down to be replaced
            missing = [saved for saved in missing if saved.name != whole[0].name]
        chosen = self._choose(intact, missing, whole)
        for saved in local:
            if saved is not chosen and (self._folder / saved.name / PIN).exists():
                self._unpin(saved)
        _prune(store, copies, local, spared=[*missing, *filter(None, [chosen])])
        if chosen is None:
            return False
        try:
            (self._folder / chosen.name / PIN).touch()
            self._send(store, chosen, store.copies())
        except DamagedCheckpoint as error:
            self._damaged.add(chosen.text)
            log.warning("%s It is not copied to the mirror.", error)
        except (OSError, StoreError):
            if (self._folder / chosen.name).exists():  # else pruning came before the pin
                raise
        finally:
            self.sending = None
        return True

    def _unpin(self, saved: Saved) -> None:
        """A stage that has finished meanwhile will not prune again. It may do so up to the moment that the pin goes."""
        path, bin_ = self._folder / saved.name, self._folder / owner.STATE / "pruned"
        (path / PIN).unlink(missing_ok=True)
        own = manifests_in(path.parent)
        newest = own[max(own)] if saved.step in own else None
        if not (newest and newest.finished) or newest.progress.non_finite_in_a_row:
            return
        if saved.step not in kept_steps(own, newest.config.checkpoint):
            shutil.rmtree(bin_, ignore_errors=True)
            with suppress(FileNotFoundError):
                shutil.rmtree(path.rename(bin_), ignore_errors=True)

    def _choose(self, local: Sequence[Saved], missing: Sequence[Saved], whole: Sequence[Copy]) -> Saved | None:
        """What was begun is completed, or a slow store might never get a copy. Milestones get every other turn."""
        if not missing:
            return None
        if self.is_last_call:
            return missing[-1]
        for saved in local:
            is_passed = any(copy.position >= saved.position for copy in whole)
            if (self._folder / saved.name / PIN).exists() and not is_passed:
                return saved
        for end in {saved.stage: saved for saved in local}.values():
            if end.stage != local[-1].stage and end in missing:  # so that a restored run has its earlier stages
                return end
        return missing[-2] if self._is_backlogs_turn and len(missing) > 1 else missing[-1]

    def _send(self, store: MirrorStore, saved: Saved, copies: Sequence[Copy]) -> None:
        started, source, left = time.monotonic(), self._folder / saved.name, list(saved.manifest.files)
        old = next((copy for copy in copies if copy.name == saved.name), None)
        if old and old.manifest.files == saved.manifest.files:
            left = [file for file in old.missing if file != MANIFEST]
            store.drop_uploads(old)
        elif old:
            store.remove(old)
        store.write(f"{saved.name}/{BEGUN}", saved.text)
        sizes, others = saved.sizes, [copy for copy in copies if copy.is_whole and copy is not old]
        arrived = [size for file, size in sizes.items() if file not in left]
        self.sending = saved, arrived
        failed: list[BaseException] = []

        def send_file(file: str) -> None:
            if failed or (self.is_last_call and not self._is_wanted(saved)):
                return
            try:
                self._send_file(store, saved, file, others)
                arrived.append(sizes[file])
            except Exception as error:
                failed.append(error)

        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            list(threads.map(send_file, left))
        if failed:
            raise failed[0]
        if len(arrived) < len(sizes):
            return
        if (source / FOR_PEOPLE).is_file():
            store.upload(source / FOR_PEOPLE, f"{saved.name}/{FOR_PEOPLE}")
        store.write(f"{saved.name}/{MANIFEST}", saved.text)
        is_whole = any(copy.is_whole and copy.text == saved.text for copy in store.copies())
        require(is_whole, f"Files of {saved.name} that were sent are missing there, or have another size.")
        self._is_backlogs_turn = all(copy.position < saved.position for copy in others)
        log.info("Mirrored %s (%s) in %.0f s", saved.name, saved.size_in_words, time.monotonic() - started)

    def _is_wanted(self, saved: Saved) -> bool:
        local = [each for each in saved_in(self._folder) if each.text not in self._damaged]
        return any(each.text == saved.text for each in _wanted(local))

    def _send_file(self, store: MirrorStore, saved: Saved, file: str, others: Sequence[Copy]) -> None:
        path, expected, name = self._folder / saved.name / file, saved.manifest.files[file], f"{saved.name}/{file}"
        same = [copy for copy in others if file.startswith(FROZEN) and copy.manifest.files.get(file) == expected]
        with suppress(StoreError):  # not every store can
            if same:
                return store.duplicate(f"{same[-1].name}/{file}", name)
        # A damaged checkpoint must not push out a sound copy.
        if (self._folder / saved.name).exists() and not (path.is_file() and checksum(path) == expected):
            raise DamagedCheckpoint(f"{path} is missing, or does not match its checksum.")
        return store.upload(path, name)

    def _send_record(self, store: MirrorStore, name: str) -> None:
        stamp, send = None, partial(store.delete, [name])
        with suppress(FileNotFoundError):
            status = (self._folder / name).stat()
            stamp = status.st_mtime_ns, status.st_size
            send = partial(store.write, name, (self._folder / name).read_bytes())
        # A folder that has lost its lines must not take the mirror's with it.
        if self._stamps.get(name, ()) != stamp and (stamp or name.endswith(REVOCABLE)):
            send()
        self._stamps[name] = stamp


def _wanted(local: Sequence[Saved]) -> list[Saved]:
    """Each stage's newest checkpoint, and its milestones."""
    names = set()
    for stage, newest in {saved.stage: saved for saved in local}.items():
        own = {saved.step: saved for saved in local if saved.stage == stage}
        saves = as_saves({step: saved.manifest for step, saved in own.items()}, newest.manifest.config.checkpoint)
        names |= {newest.name, *(own[save.step].name for save in saves if save.is_milestone)}
    return [saved for saved in local if saved.name in names]


def _prune(store: MirrorStore, copies: Sequence[Copy], local: Sequence[Saved], spared: Sequence[Saved]) -> None:
    """The run's own rule, on the whole copies. So it never counts one that is not there yet."""
    kept = {saved.name for saved in spared}
    for stage, newest in {each.stage: each for each in (*copies, *local)}.items():
        own = {copy.step: copy for copy in copies if copy.stage == stage and copy.is_whole}
        steps = kept_steps({step: copy.manifest for step, copy in own.items()}, newest.manifest.config.checkpoint)
        kept |= {own[step].name for step in steps}
        # An unfinished, damaged or undone one stays until a later one is whole.
        kept |= {copy.name for copy in copies if copy.stage == stage and copy.step > max(own, default=-1)}
    for copy in copies:
        if copy.name not in kept:
            store.remove(copy)
