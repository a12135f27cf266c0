"""One live run in a run folder. The kernel holds the lock, so it ends with its process, however that ends."""

import fcntl
import logging
import os
import socket
from pathlib import Path
from typing import BinaryIO

from hdtrain import attempt
from hdtrain.errors import UserError

log = logging.getLogger(__name__)

LOCK = ".lock"

_held: set[BinaryIO] = set()


def _release_in_child() -> None:
    """A forked worker shares the lock, and would keep it if it outlived a killed run."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_release_in_child)


class RunLock:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._file: BinaryIO | None = None

    def acquire(self, remedy: str = "Stop that run, or choose a new run.dir.") -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # A file, as NFS locks a folder on one machine only. It is never removed: two runs could then lock one each.
        self._file = file = open(self._folder / LOCK, "a+b", buffering=0)  # noqa: SIM115  (see release)
        _held.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            holder = file.read().decode(errors="replace").strip() or "another process"
            refusal = UserError(f"{self._folder} is in use by {holder}. {remedy}")
            # A file server keeps the lock of a node that has died for some minutes.
            raise attempt.blamed(refusal, "error" if "SLURM_RESTART_COUNT" in os.environ else "mistake", ()) from None
        except OSError as error:
            log.warning("%s cannot be locked (%s): take care to start no second run in it.", self._folder, error)
        file.truncate(0)
        try:
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        except OSError as error:
            raise UserError(f"Cannot write in {self._folder}: {error.strerror}.") from error

    def release(self) -> None:
        if self._file is not None:
            _held.discard(self._file)
            self._file.close()
