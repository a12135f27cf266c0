"""The process that copies. Signing and hashing in a thread of the trainer would hold the lock that its steps need.

Its input is one line of settings, and then one line once the run has ended. Each line of its output is a JSON object.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from hdtrain.checkpoint.lock import RunLock
from hdtrain.checkpoint.mirror.contents import run_checkpoints, saved_in
from hdtrain.checkpoint.mirror.copier import Copier
from hdtrain.checkpoint.mirror.owner import STATE
from hdtrain.checkpoint.mirror.store import MirrorStore
from hdtrain.errors import UserError
from hdtrain.object_store.failures import PATIENCE_SECONDS, StoreError

log = logging.getLogger("hdtrain")

LOOK_SECONDS = 1.0  # between looks at the folder
LONGEST_PAUSE = 120.0  # between tries
REPORT_SECONDS, LAST_REPORT_SECONDS = 1800.0, 60.0  # between warnings; between lines while the run waits
NICENESS = 10


def _say(**values: object) -> None:
    os.write(sys.stdout.fileno(), json.dumps(values).encode() + b"\n")


class _ToTheRun(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(level=record.levelno, text=record.getMessage())


class Service:
    def __init__(self, folder: Path, url: str, parent: int) -> None:
        self._folder, self._url, self._parent = folder, url, parent
        self._copier, self._ended = Copier(folder, url, lambda name: _say(furthest=name)), threading.Event()
        self._reported_at: float | None = None  # or when the work in hand began; None while the mirror is up to date
        self._failure: str | None = None
        self._failing_since = 0.0

    def serve(self) -> bool:
        """Returns once the run has ended: whether the mirror has all."""
        for watch in (self._await_end, self._follow_parent, self._report):
            threading.Thread(target=watch, daemon=True).start()
        with suppress(StoreError):
            MirrorStore(self._url)  # the imports, which a low priority would drag out
        os.setpriority(os.PRIO_PGRP, 0, max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        copied, pause = None, LOOK_SECONDS
        while True:
            is_last = self._ended.is_set()
            try:
                if (found := run_checkpoints(self._folder)) != copied or is_last:
                    self._catch_up()
                if is_last:
                    return True
                copied, pause = found, LOOK_SECONDS
            except Exception as error:
                self._note(error)
                may_pass = isinstance(error, StoreError) and error.passing
                if is_last and not (may_pass and time.monotonic() < self._failing_since + PATIENCE_SECONDS):
                    return False
                pause = min(2 * pause, 15 if is_last else LONGEST_PAUSE)
            time.sleep(pause) if is_last else self._ended.wait(pause)

    def _catch_up(self) -> None:
        self._reported_at = self._reported_at or time.monotonic()
        lock = RunLock(self._folder / STATE)  # a command that finds its stage finished does not lock the run
        try:
            lock.acquire()
            while self._copier.copy_next():
                self._recovered()
        finally:
            lock.release()
        self._recovered()

    def _recovered(self) -> None:
        if self._failure:
            log.info("The mirror works again.")
            _say(failure=None)
        self._failure = self._reported_at = None

    def _note(self, error: Exception) -> None:
        is_new = self._failure is None
        self._failure = str(error) if isinstance(error, UserError | OSError) else f"{error!r}."
        _say(failure=self._failure)
        if is_new:
            self._failing_since = self._reported_at = time.monotonic()
            if not self._ended.is_set():
                log.warning("Cannot write the mirror: %s Training goes on, and so do the tries.", self._failure)

    def _report(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            if self._copier.sending:
                self._reported_at = self._reported_at or time.monotonic()
            has_ended, since = self._ended.is_set(), self._reported_at
            if since and time.monotonic() - since > (LAST_REPORT_SECONDS if has_ended else REPORT_SECONDS):
                self._reported_at = time.monotonic()
                with suppress(OSError, UserError):
                    log.log(logging.INFO if has_ended else logging.WARNING, "%s", self._lag())

    def _lag(self) -> str:
        newest = next((saved.name for saved in reversed(saved_in(self._folder))), "nothing")
        words = (
            f"The mirror is behind: it has {self._copier.furthest or 'no copy yet'}, and the run has saved {newest}."
        )
        if sending := self._copier.sending:
            saved, arrived = sending
            words += (
                f" {sum(arrived) / sum(saved.sizes.values()):.0%} of {saved.name} ({saved.size_in_words}) is there."
            )
        return f"{words} {self._failure or ''}".strip()

    def _await_end(self) -> None:
        if not os.read(sys.stdin.fileno(), 1):
            os._exit(1)
        self._failing_since = time.monotonic()
        self._copier.is_last_call = True
        self._ended.set()

    def _follow_parent(self) -> None:
        """A process that the run has forked may keep the input open."""
        while os.getppid() == self._parent:
            time.sleep(LOOK_SECONDS / 4)
        os._exit(1)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # Slurm sends them to every process of a rank
        signal.signal(number, signal.SIG_IGN)
    log.handlers, log.propagate = [_ToTheRun()], False
    log.setLevel(logging.INFO)
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:  # a buffer would take the next line too
        settings = json.loads(lines.readline())
    os._exit(0 if Service(Path(settings["folder"]), settings["url"], settings["parent"]).serve() else 1)
