"""The parent of a Slurm rank, which reports what a rank cannot: that it was killed, or has stopped."""

import faulthandler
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
SIGN_OF_LIFE_SECONDS = 2.0  # job.sh takes a rank whose note is 5 s older than the newest for silent
LINGER_SECONDS = 6.0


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
        time.sleep(1)
    os._exit(1)


class _Supervisor:
    def __init__(self, child: int, rank: int, pulse: mmap.mmap) -> None:
        self._child, self._rank, self._pulse = child, rank, pulse
        self._status: int | None = None  # minus the signal's number if one ended the child
        self._seen_at = time.monotonic()

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: self._send(number))
        silence = 0.0
        while self._tick() is None:
            # Ticks, not the clock: a job that is suspended as a whole does not hang.
            silence, self._pulse[0] = 0.0 if self._pulse[0] else silence + TICK_SECONDS, 0
            if silence > SIGN_OF_LIFE_SECONDS and self._patience().has_run_out(silence):
                self._end_the_stopped(silence)
                return 1
        status = self._status or 0
        if status < 0:
            hint = ", as when the host runs out of memory" * (-status == signal.SIGKILL)
            cause = f"It died of signal {-status} ({signal.strsignal(-status)}){hint}."
            attempt.note_failure(attempt.Blame("signal", (self._rank,)), cause)
        elif status > 1:  # with 1, it has left a note, or follows another rank
            attempt.note_failure(attempt.Blame("error", (self._rank,)), f"It exited with status {status}.")
        elif status and not attempt.has_note("failure"):
            self._wait(LINGER_SECONDS)  # srun ends all ranks after this one, and the culprit must show by its silence
        return 128 - status if status < 0 else status

    def _patience(self) -> attempt.Patience:
        with suppress(OSError, ValueError):
            return attempt.Patience(float(Path(os.environ[attempt.FOLDER], f"arrived.{self._rank}").read_text()))
        return attempt.Patience()

    def _tick(self) -> int | None:
        time.sleep(TICK_SECONDS)
        if time.monotonic() - self._seen_at >= SIGN_OF_LIFE_SECONDS:
            self._seen_at = time.monotonic()
            with suppress(OSError):
                os.utime(Path(os.environ[attempt.FOLDER], f"rank.{self._rank}"))
        if self._status is None and (ended := os.waitpid(self._child, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def _wait(self, seconds: float) -> None:
        for _ in range(round(seconds / TICK_SECONDS)):
            self._tick()

    def _send(self, number: int) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._child, number)

    def _end_the_stopped(self, seconds: float) -> None:
        """It does not wait for the child, which may be stuck in a driver for good."""
        cause = f"It was stopped, or stuck outside Python, for {seconds:.0f} s."
        attempt.note_failure(attempt.Blame("hang", (self._rank,)), cause)
        print(f"Error: Rank {self._rank} hangs. {cause} Its threads are at:", file=sys.stderr, flush=True)
        self._send(signal.SIGUSR2)
        self._send(signal.SIGCONT)
        self._wait(2 * TICK_SECONDS)
        self._send(signal.SIGKILL)
        self._wait(LINGER_SECONDS / 2)  # for the flight recorders of the others
