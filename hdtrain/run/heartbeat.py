"""When one rank ends, the others follow within seconds, on every machine and under any launcher.

Left alone they would wait in an NCCL collective until its timeout, deaf to the launcher's TERM.
"""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import NoReturn

import torch
import torch.distributed as dist

from hdtrain import process
from hdtrain.distributed import world
from hdtrain.errors import UserError, require

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
GRACE_SECONDS = 3.0


@contextmanager
def ranks_joined(timeout_minutes: float) -> Iterator[None]:
    """An error that ends the block on every rank leaves nothing behind, so a program can catch it and go on."""
    require(
        all(thread.name != "heartbeat" for thread in threading.enumerate()),
        "An earlier call failed on this rank alone, and the others still wait for it. Let the program end, and "
        "start it again.",
    )
    heartbeat = Heartbeat(timeout_minutes)
    # A command is about to exit, and need not wait for what a failed step has left on the device.
    with world.joined(timeout_minutes, lambda: heartbeat.have_all_left and not process.is_ours), heartbeat:
        yield


class Heartbeat:
    """A thread on each rank meets the others over gloo, which notices at once when a peer's sockets close."""

    def __init__(self, timeout_minutes: float) -> None:
        self._timeout = timedelta(minutes=timeout_minutes)
        self._leaving, self._lost, self.have_all_left = threading.Event(), False, False
        self._answered, self._silence = time.monotonic(), 0.0  # when all ranks last met; how long before the loss
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def __enter__(self) -> None:
        if dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
            self._answered = time.monotonic()
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._thread.ident is None:
            return
        self._leaving.set()
        self._thread.join(None if error is None else GRACE_SECONDS)
        if self.have_all_left:
            dist.destroy_process_group(self._group)
        elif self._lost and not isinstance(error, UserError | KeyboardInterrupt):
            self._follow()  # this error is only a broken connection, and its traceback would bury the cause
        else:
            atexit.register(self._abandon_the_others)  # once the error is printed

    def _abandon_the_others(self) -> None:
        if not self.have_all_left:  # tearing down groups that they still wait in could hang
            _exit_now()

    def _beat(self) -> None:
        staying = torch.ones(1, dtype=torch.int32)
        try:
            while staying.item():
                staying.fill_(not self._leaving.wait(BEAT_SECONDS))
                dist.all_reduce(staying, dist.ReduceOp.MAX, self._group)
                self._answered = time.monotonic()
            self.have_all_left = True
        except RuntimeError:
            self._lost, self._silence = True, time.monotonic() - self._answered
            time.sleep(2 * GRACE_SECONDS)  # this rank may have an error of its own to print
            self._follow()

    def _follow(self) -> NoReturn:
        if self._silence >= self._timeout.total_seconds():
            log.error(
                "Rank %d timed out, as another has not answered for parallel.timeout_minutes=%g. That one hangs or is "
                "stopped, or its machine is cut off.",
                *(dist.get_rank(), self._timeout.total_seconds() / 60),
            )
        elif int(os.environ.get("LOCAL_RANK", 0)) == 0:
            log.error(
                "Another rank has ended, so rank %d ends too. That rank failed above, or was killed.", dist.get_rank()
            )
        _exit_now()


def _exit_now() -> NoReturn:
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(1)
