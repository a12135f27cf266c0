"""The run's side of checkpoint.mirror: it starts the process that copies, passes on its words, and waits at the end."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hdtrain.checkpoint.mirror.contents import saved_in
from hdtrain.checkpoint.mirror.copier import Copier
from hdtrain.checkpoint.mirror.owner import recorded_url
from hdtrain.config.schema import Config
from hdtrain.errors import HIDDEN, UserError, require, without_secrets
from hdtrain.run.waiting import is_first_rank, wait_for_all

log = logging.getLogger(__name__)

RESTART_SECONDS = 60.0


class Mirroring:
    """Lives on rank 0."""

    def __init__(self, folder: Path, url: str) -> None:
        self._settings = {"folder": str(folder.absolute()), "url": url, "parent": os.getpid()}
        self._process: subprocess.Popen[bytes] | None = None
        self._turn, self._woken = threading.Lock(), threading.Event()
        self._has_ended = self._is_closed = False
        self.told: dict[str, str | None] = {}  # "furthest", the name of that copy, and the last "failure"
        self.has_all = False
        self._thread = threading.Thread(target=self._keep_running, name="mirror", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def end(self) -> None:
        """It copies what is left, and then stops running."""
        with self._turn:
            self._has_ended = True
            self._write("\n")
        self._woken.set()

    def close(self) -> None:
        with self._turn:
            self._has_ended = self._is_closed = True
            if self._process:
                self._process.kill()
        self._woken.set()
        self._thread.join(5)  # a process that waits for a lost mount cannot be killed

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            if self._process and self._process.stdin:
                self._process.stdin.write(text.encode())

    def _keep_running(self) -> None:
        while not self._is_closed:
            is_last = self._has_ended
            try:
                status = self._run_once()
            except OSError as error:
                status, self.told["failure"] = -1, f"Its process does not start: {error}."
            self.has_all = status == 0
            if is_last or (self._has_ended and status >= 0):
                return
            if not self._has_ended:
                log.warning("The mirror's process ended with status %d, and starts again. %s", status, self.failure)
            self._woken.wait(RESTART_SECONDS)

    @property
    def failure(self) -> str:
        return self.told.get("failure") or ""

    def _run_once(self) -> int:
        command, pipe = [sys.executable, "-P", "-m", "hdtrain.checkpoint.mirror"], subprocess.PIPE
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with self._turn:
            if self._is_closed:
                return -1
            # Anyone can read a command line, and the URL may hold a password.
            self._process = process = subprocess.Popen(
                command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment, process_group=0
            )
            self._write(json.dumps(self._settings) + "\n" + "\n" * self._has_ended)
        with process:
            for line in process.stdout or ():
                self._hear(line.decode(errors="replace").strip())
        return process.returncode

    def _hear(self, line: str) -> None:
        try:
            values = dict(json.loads(line))
        except (ValueError, TypeError):
            values = {"failure": line}  # a crash's last line says why
        if "text" in values:
            log.log(values["level"], "%s", without_secrets(values["text"]))
        else:
            self.told |= values


@contextmanager
def mirrored(config: Config) -> Iterator[Callable[[Callable[[], bool]], None]]:
    """Every rank enters. It gives the wait for the last copy, which ends early when its argument returns true."""
    url, folder = config.checkpoint.mirror, Path(config.run.dir).expanduser()
    mirroring, shown = Mirroring(folder, url) if url and is_first_rank() else None, without_secrets(url or "")

    def wait(is_asked_to_stop: Callable[[], bool]) -> None:
        minutes = config.checkpoint.mirror_wait_minutes
        deadline = time.monotonic() + 60 * minutes
        if mirroring:
            log.info("Waiting for the mirror %s, for at most checkpoint.mirror_wait_minutes=%g.", shown, minutes)
            mirroring.end()
        if url:
            wait_for_all(
                lambda: not (mirroring and mirroring.is_running and time.monotonic() < deadline), is_asked_to_stop
            )

    try:
        yield wait
    finally:
        if mirroring:
            mirroring.close()
            _say_how_far(mirroring, folder, shown)


def _say_how_far(mirroring: Mirroring, folder: Path, shown: str) -> None:
    newest = None
    with suppress(OSError, UserError):
        newest = next((saved.name for saved in reversed(saved_in(folder))), None)
    furthest = mirroring.told.get("furthest", "")
    if newest and mirroring.has_all and furthest == newest:
        log.info("The mirror %s is up to date, with %s.", shown, newest)
    elif newest:
        has = {None: "It has no whole copy", "": "What it has is not known"}.get(furthest, f"It has {furthest}")
        has += ", but may lack earlier ones" if furthest == newest else f", and the run has saved {newest}"
        parts = f"The mirror {shown} is behind. {has}.", mirroring.failure, "The same command catches up."
        log.warning("%s", without_secrets(" ".join(filter(None, parts))))


def catch_up(config: Config) -> None:
    """For a finished run, outside training."""
    with mirrored(config) as wait:
        wait(lambda: False)


def follow_rollback(folder: Path) -> None:
    """At once, as the folder may be lost before it trains again."""
    if not (url := recorded_url(folder)):
        return
    try:
        require(HIDDEN not in url, "Its URL has a secret, which is not stored.")
        (copier := Copier(folder, url)).follow()
        log.info("The mirror %s follows, and has %s.", url, copier.furthest or "no copy until the run trains again")
    except (UserError, OSError) as error:
        log.warning("The mirror %s learns of this rollback only when the run trains again. %s", url, error)
