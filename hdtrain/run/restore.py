"""Bringing back from checkpoint.mirror what a run's folder has lost, before anything reads that folder."""

import logging
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from hdtrain.checkpoint import rollbacks
from hdtrain.checkpoint.lock import RunLock
from hdtrain.checkpoint.manifest import MANIFEST, PARTIAL, checkpoint_name, checksum
from hdtrain.checkpoint.mirror import owner
from hdtrain.checkpoint.mirror.contents import RUN_RECORDS, STAGE_RECORDS, ahead, run_checkpoints, saved_in
from hdtrain.checkpoint.mirror.copier import FILES_AT_ONCE
from hdtrain.checkpoint.mirror.store import FOR_PEOPLE, Copy, MirrorStore
from hdtrain.config.checks import check_places
from hdtrain.config.schema import Config
from hdtrain.errors import HIDDEN, UserError, require, without_secrets
from hdtrain.files import sync, url_below, write_whole
from hdtrain.object_store.failures import StoreError, patiently
from hdtrain.run import waiting
from hdtrain.run.heartbeat import ranks_joined

log = logging.getLogger(__name__)

GLANCE_SECONDS = 20.0  # that a run which has checkpoints waits for the store's answer


def restore_together(configs: Sequence[Config]) -> None:
    """Every rank calls this, and they share the download."""
    if any(config.checkpoint.mirror for config in configs):
        with ranks_joined(configs[0].parallel.timeout_minutes):
            restore(configs)


def restore(configs: Sequence[Config], *, dry_run: bool = False) -> None:
    for config in configs:
        if config.checkpoint.mirror:
            check_places(config)
            _restore(Path(config.run.dir).expanduser(), config.checkpoint.mirror, dry_run)


def _restore(folder: Path, url: str, dry_run: bool) -> None:
    is_empty = waiting.on_first_rank(lambda: not run_checkpoints(folder))
    try:
        _Restore(folder, url, is_empty).run(dry_run)
    except StoreError as error:
        require(
            not is_empty,
            f"{folder} has no checkpoint, and its checkpoint.mirror, which may have some, cannot be used. {error} "
            "To start from step 0 without a mirror, leave the key out.",
        )
        log.warning("The run goes on from its folder, as the mirror cannot be read. %s", error)


def restore_step(stage: Path, step: int) -> None:
    """A checkpoint that only the mirror has, if it does. The caller holds the run's lock."""
    if (url := owner.recorded_url(stage.parent)) and HIDDEN not in url and not (stage / checkpoint_name(step)).exists():
        try:
            _Restore(stage.parent, url, is_empty=False).add(f"{stage.name}/{checkpoint_name(step)}")
        except UserError as error:
            log.warning("The mirror, which may have that step, cannot be used. %s", error)


class _Restore:
    def __init__(self, folder: Path, url: str, is_empty: bool) -> None:
        self._folder, self._url, self._is_empty, self._shown = folder, url, is_empty, without_secrets(url)

    def _staging(self, copy: Copy) -> Path:
        """Beside its place, as a stage's folder may be a link to another disk. The next save clears it."""
        return self._folder / copy.stage / PARTIAL

    def run(self, dry_run: bool) -> None:
        is_claimed, copies = waiting.on_first_rank(self._look_in_time)
        if dry_run and copies:
            log.warning(
                "%s would first be restored to %s. What follows leaves that out.", self._folder, copies[-1].name
            )
        if dry_run or not (copies or (self._is_empty and not is_claimed)):
            return
        with ExitStack() as held:
            lock = RunLock(self._folder)
            held.callback(lock.release)
            waiting.on_first_rank(lock.acquire)
            _, copies = waiting.on_first_rank(self._look_in_time)  # until now another command could have restored it
            chosen, damaged = self._fetch_newest(copies)
            waiting.on_first_rank(partial(self._publish, chosen, damaged))

    def add(self, name: str) -> None:
        store, record = MirrorStore(self._url), rollbacks.read_rollbacks(self._folder)
        owner.is_claimed(store, self._folder, saved_in(self._folder), copies := store.copies())
        valid = [copy for copy in copies if copy.is_whole and not rollbacks.is_undone(copy.manifest, record)]
        if steps := [str(copy.step) for copy in valid if name.startswith(f"{copy.stage}/")]:
            log.info("The mirror has the steps %s.", ", ".join(steps))
        for copy in self._fetch_newest([copy for copy in valid if copy.name == name])[0]:
            self._name(store, copy)

    def _look_in_time(self) -> tuple[bool, list[Copy]]:
        if self._is_empty:
            return patiently(self._url, self._look)
        try:
            return waiting.in_a_thread(self._look).result(GLANCE_SECONDS)
        except TimeoutError:
            raise StoreError(f"{self._url} has not answered in {GLANCE_SECONDS:g} s.") from None

    def _look(self) -> tuple[bool, list[Copy]]:
        """Whether the mirror names this folder, and its copies that are further."""
        store, local = MirrorStore(self._url), saved_in(self._folder)
        copies, record = store.copies(), rollbacks.read_rollbacks(self._folder)
        is_claimed = owner.is_claimed(store, self._folder, local, copies)
        if text := store.read(rollbacks.FILE):
            mirrored = rollbacks.parse_rollbacks(text, name := url_below(self._url, rollbacks.FILE))
            require(
                not local or len(record) >= len(mirrored),
                f"{self._folder} lacks a rollback that its mirror has. If it is an older copy of the run, move it "
                f"away, and the run is restored. If it has only lost that record, copy {name} into it.",
            )
            record = max(record, mirrored, key=len)
        further = ahead(copies, self._folder, local, record)
        require(
            further or local or not record,
            f"{self._folder} has no checkpoint, and a rollback undid all those in {self._url}. To start from step 0, "
            "choose another checkpoint.mirror.",
        )
        return is_claimed, further

    def _fetch_newest(self, copies: Sequence[Copy]) -> tuple[list[Copy], list[tuple[Copy, list[str]]]]:
        """Each stage's newest intact copy, the furthest first, and the damaged ones with their bad files."""
        chosen: dict[str, Copy] = {}
        damaged = []
        for copy in (copy for copy in reversed(copies) if copy.stage not in chosen):
            log.info("Restoring %s (%s) from %s.", copy.name, copy.size_in_words, self._shown)
            if bad := copy.missing or [file for own in waiting.together(partial(self._fetch, copy)) for file in own]:
                log.warning("That copy is damaged: %s is missing, or does not match its checksum.", bad[0])
                damaged.append((copy, bad))
                waiting.on_first_rank(partial(shutil.rmtree, self._staging(copy), ignore_errors=True))
            else:
                chosen[copy.stage] = copy
        require(
            chosen or not (self._is_empty and damaged),
            f"{self._folder} has no checkpoint, and every copy in {self._url} is damaged. To start from step 0, "
            "choose another checkpoint.mirror.",
        )
        return list(chosen.values()), damaged

    def _fetch(self, copy: Copy) -> list[str]:
        """This rank's share, without what an earlier try has brought. Returns the damaged files."""
        (rank, ranks), store, target = waiting.rank_and_ranks(), MirrorStore(self._url), self._staging(copy)

        def is_intact(file: str) -> bool:
            path, expected = target / file, copy.manifest.files[file]
            if ".." in Path(file).parts or not path.is_relative_to(target):
                return False
            if not (path.is_file() and checksum(path) == expected):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)  # a killed save may have left a link, which must not be written through
                patiently(self._url, lambda: store.download(f"{copy.name}/{file}", path))
                if checksum(path) != expected:
                    return False
            sync(path)
            return True

        files = sorted(copy.manifest.files)[rank::ranks]
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            return [file for file, intact in zip(files, threads.map(is_intact, files), strict=True) if not intact]

    def _publish(self, chosen: Sequence[Copy], damaged: Sequence[tuple[Copy, list[str]]]) -> None:
        """The furthest checkpoint takes its name first, so no kill leaves a run that goes on from an earlier one."""
        store = MirrorStore(self._url)
        patiently(self._url, lambda: owner.claim(store, self._folder))
        for copy, files in damaged:
            with suppress(UserError):
                store.withdraw(copy, set(files) & set(copy.manifest.files))
        records = [name for name in RUN_RECORDS if chosen and not (self._folder / name).exists()]
        for name in (*records, *(f"{copy.stage}/{name}" for copy in chosen for name in STAGE_RECORDS)):
            self._bring(store, name, self._folder / name)
        for copy in chosen:
            self._name(store, copy)
        if chosen:
            log.info("Restored %s up to %s.", self._folder, chosen[0].name)

    def _name(self, store: MirrorStore, copy: Copy) -> None:
        fetched = self._staging(copy)
        for path in list(fetched.rglob("*")):  # an earlier try, or a killed save, may have been of another checkpoint
            if path.is_file() and str(path.relative_to(fetched)) not in copy.manifest.files:
                path.unlink()
        self._bring(store, f"{copy.name}/{FOR_PEOPLE}", fetched / FOR_PEOPLE)
        write_whole(fetched / MANIFEST, copy.text)
        fetched.rename(self._folder / copy.name)
        sync(self._folder / copy.stage)

    def _bring(self, store: MirrorStore, name: str, path: Path) -> None:
        if (content := patiently(self._url, partial(store.read, name))) is not None:
            path.parent.mkdir(exist_ok=True)
            write_whole(path, content)
