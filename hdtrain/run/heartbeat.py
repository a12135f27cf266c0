"""When one rank ends or hangs, the others end too, on every machine and under any launcher.

Left alone they would wait in an NCCL collective until its timeout, deaf to the launcher's TERM.
"""

import atexit
import faulthandler
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from hdtrain import attempt, process
from hdtrain.distributed import flight_recorder, world
from hdtrain.errors import UserError, require
from hdtrain.run.hangs import Watch, culprits

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
GRACE_SECONDS = 3.0
DUMP_SECONDS = 60.0  # what hangs the rank, a device or a file system, may hang its dumps too


@contextmanager
def ranks_joined(timeout_minutes: float) -> Iterator[None]:
    """An error that ends the block on every rank leaves nothing behind, so a program can catch it and go on."""
    require(
        all(thread.name != "heartbeat" for thread in threading.enumerate()),
        "An earlier call failed on this rank alone, and the others still wait for it. Let the program end, and "
        "start it again.",
    )
    heartbeat = Heartbeat(timeout_minutes)
    attempt.patience.timeout = 60 * timeout_minutes
    attempt.write_note(f"arrived.{os.environ.get('RANK')}", str(attempt.patience.timeout))
    with ExitStack() as held:
        try:
            # A command is about to exit, and need not wait for what a failed step has left on the device.
            held.enter_context(world.joined(timeout_minutes, lambda: heartbeat.have_all_left and not process.is_ours))
        except RuntimeError as error:
            if re.search("(?i)timed? ?out", str(error)):
                attempt.blamed(error, "hang", ranks=())  # of a rank that has not arrived
            raise
        held.enter_context(heartbeat)
        yield


class Heartbeat:
    """A thread on each rank meets the others over gloo, which notices at once when a peer's sockets close."""

    def __init__(self, timeout_minutes: float) -> None:
        self._timeout = timedelta(minutes=timeout_minutes)
        self._leaving, self._lost, self.have_all_left = threading.Event(), False, False
        self._watch, self._group = Watch(), None
        self._answered, self._silence = time.monotonic(), 0.0  # when all ranks last met; how long before the loss
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)

    def __enter__(self) -> None:
        if dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
        if self._group or attempt.FOLDER in os.environ:  # nothing would start a lone process again
            self._answered = time.monotonic()
            self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._thread.ident is None:
            return
        self._leaving.set()
        self._thread.join(None if error is None else GRACE_SECONDS)
        if self.have_all_left:
            if self._group:
                dist.destroy_process_group(self._group)
        elif self._lost and not isinstance(error, UserError | KeyboardInterrupt):
            self._follow()  # this error is only a broken connection, and its traceback would bury the cause
        else:
            atexit.register(self._abandon_the_others)  # once the error is printed

    def _abandon_the_others(self) -> None:
        if not self.have_all_left:  # tearing down groups that they still wait in could hang
            _exit_now()

    def _beat(self) -> None:
        staying, looked = True, time.monotonic()
        try:
            while staying:
                staying = not self._leaving.wait(BEAT_SECONDS)
                # A long gap is no standstill of the trainer: this thread was stopped too.
                seconds, looked = min(time.monotonic() - looked, 2 * BEAT_SECONDS), time.monotonic()
                flags = torch.tensor([staying, self._watch.finds_a_hang(seconds)], dtype=torch.int32, device="cpu")
                if self._group:
                    dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
                staying, hangs = flags.tolist()
                self._answered = time.monotonic()
                if hangs:
                    self._end_the_hang()
            self.have_all_left = True
        except RuntimeError:
            self._lost, self._silence = True, time.monotonic() - self._answered
            attempt.write_note(f"followed.{dist.get_rank()}")  # however it ends now, it is not the cause
            if attempt.patience.has_run_out(self._silence + BEAT_SECONDS):
                _exit_in(DUMP_SECONDS)
                flight_recorder.dump(dist.get_rank())
            time.sleep(2 * GRACE_SECONDS)  # this rank may have an error of its own to print
            self._follow()

    def _end_the_hang(self) -> NoReturn:
        _exit_in(DUMP_SECONDS)
        rank, standings = dist.get_rank(), list[Any]([self._watch.standing()] * dist.get_world_size())
        if self._group:
            dist.all_gather_object(standings, standings[0], self._group)
        guilty = culprits(standings)
        first = min(guilty, default=0)
        cause = f"It stands still in {standings[first].place}."
        if not guilty:
            cause = f"All ranks wait alike, rank 0 in {standings[0].place}."
        attempt.note_failure(attempt.Blame("hang", tuple(guilty)), cause)
        dumped = flight_recorder.dump(rank) if self._group else None
        if rank == first:
            log.error(
                "%s, and parallel.timeout_minutes is %g. %s%s Its threads are at:",
                f"Rank {rank} hangs on {standings[rank].host}" if guilty else "The run hangs",
                self._timeout.total_seconds() / 60,
                cause,
                f" Each rank's last collectives are in {dumped.parent}." if dumped else "",
            )
            faulthandler.dump_traceback(2)
        if self._group:
            dist.barrier(self._group)  # the launcher ends all ranks after the first
        _exit_now()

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


def _exit_in(seconds: float) -> None:
    timer = threading.Timer(seconds, os._exit, [1])
    timer.daemon = True
    timer.start()


def _exit_now() -> NoReturn:
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(1)
