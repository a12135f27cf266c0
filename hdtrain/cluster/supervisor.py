"""The parent of a Slurm rank, which reports what a rank cannot: that it was killed, or has stopped."""

import faulthandler
import math
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hdtrain import attempt

TICK_SECONDS = 0.25
BEAT_SECONDS = 1.0
FROZEN_SECONDS = 4.0


def supervised(main: Callable[[], int]) -> int:
    """Runs `main` in a child process. Returns the exit status, in both."""
    rank = int(os.environ["SLURM_PROCID"])
    attempt.write_note(f"rank.{rank}", os.environ["SLURMD_NODENAME"])
    pulse, parent = mmap.mmap(-1, 1), os.getpid()
    if child := os.fork():
        return _Supervisor(child, rank, pulse).run()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, chain=True)  # prints the stacks, and ends the process
    threading.Thread(target=_beat, args=(pulse, parent), name="pulse", daemon=True).start()
    return main()


def _beat(pulse: mmap.mmap, parent: int) -> None:
    """Sets the byte that the parent clears."""
    while os.getppid() == parent:
        pulse[0] = 1
        time.sleep(BEAT_SECONDS)
    os._exit(1)


class _Supervisor:
    def __init__(self, child: int, rank: int, pulse: mmap.mmap) -> None:
        self._child, self._rank, self._pulse = child, rank, pulse
        self._status: int | None = None  # minus the signal's number if one ended the child
        self._is_terminated = self._has_answered = False
        self._ticked_at, self._thawed_at = time.monotonic(), -math.inf

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._pass_on)
        silence = 0.0
        while (status := self._tick()) is None:
            # Ticks, not the clock: a job that is suspended as a whole does not hang.
            silence, self._pulse[0] = 0.0 if self._pulse[0] else silence + TICK_SECONDS, 0
            if silence > 2 * BEAT_SECONDS and self._patience().has_run_out(silence):
                self._end_the_stopped(silence)
                return 1
        self._answer()
        if status and not (self._is_terminated or attempt.has_note(f"followed.{self._rank}")):
            self._note_end(status)
        return 128 - status if status < 0 else status

    def _tick(self) -> int | None:
        time.sleep(TICK_SECONDS)
        if time.monotonic() - self._ticked_at > FROZEN_SECONDS:
            self._thawed_at = time.monotonic()
        self._ticked_at = time.monotonic()
        if self._is_terminated:
            self._answer()
        if self._status is None and (ended := os.waitpid(self._child, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def _answer(self) -> None:
        """When one rank ends, srun sends TERM to all. So a rank that leaves no such note was dead or frozen."""
        if not self._has_answered and time.monotonic() - self._thawed_at > FROZEN_SECONDS:  # Slurm sends CONT first
            attempt.write_note(f"answered.{self._rank}")
        self._has_answered = True

    def _note_end(self, status: int) -> None:
        """After an exception, the rank's own note comes first."""
        if status > 0:
            attempt.note_failure(attempt.Blame("error", (self._rank,)), f"It exited with status {status}.")
        else:
            hint = ", as when the host runs out of memory" * (-status == signal.SIGKILL)
            cause = f"It died of signal {-status} ({signal.strsignal(-status)}){hint}."
            attempt.note_failure(attempt.Blame("signal", (self._rank,)), cause)

    def _patience(self) -> attempt.Patience:
        with suppress(OSError, ValueError):
            return attempt.Patience(float(Path(os.environ[attempt.FOLDER], f"arrived.{self._rank}").read_text()))
        return attempt.Patience()

    def _pass_on(self, number: int, frame: object = None) -> None:
        self._is_terminated |= number == signal.SIGTERM
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _end_the_stopped(self, seconds: float) -> None:
        """It does not wait for the child, which may be stuck in a driver for good."""
        cause = f"It was stopped, or stuck outside Python, for {seconds:.0f} s."
        attempt.note_failure(attempt.Blame("hang", (self._rank,)), cause)
        print(f"Error: Rank {self._rank} hangs. {cause} Its threads are at:", file=sys.stderr, flush=True)
        self._pass_on(signal.SIGUSR2)
        self._pass_on(signal.SIGCONT)
        time.sleep(1)
        self._pass_on(signal.SIGKILL)
