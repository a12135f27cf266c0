"""Whether this rank stands still, and which of the ranks that do is the one that the others wait for."""

import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hdtrain.attempt import patience
from hdtrain.distributed import world
from hdtrain.step import timers

HELPERS = ("checkpoint", "data")  # the threads that training waits for
_COMMUNICATION = re.compile(r"/torch/distributed/|/pipeline_parallel/|/hdtrain/distributed/point_to_point")


class Standing(NamedTuple):
    host: str
    place: str  # of the thread that trains
    is_communicating: bool
    collectives: dict[str, int]  # how many it has begun in each of its groups


class Watch:
    """Of the thread that makes it. Work of any length moves on in the code, or reads or writes, so it is no hang."""

    def __init__(self) -> None:
        self._trainer = threading.current_thread()
        self._last: list[object] = []
        self.still_seconds = 0.0

    def finds_a_hang(self, seconds_since_last: float) -> bool:
        threads = [self._trainer, *(thread for thread in threading.enumerate() if thread.name in HELPERS)]
        now: list[object] = [(_stack(thread), _bytes_moved(thread)) for thread in threads]
        is_still = now == self._last and not patience.excuses
        self._last, self.still_seconds = now, self.still_seconds + seconds_since_last if is_still else 0.0
        return patience.has_run_out(self.still_seconds)

    def standing(self) -> Standing:
        stack = _stack(self._trainer)
        file, line, function = next((each for each in stack if not _is_a_bare_wait(each[0])), stack[0])
        place = f"{function} ({file}:{line})"
        return Standing(socket.gethostname(), place, bool(_COMMUNICATION.search(file)), world.collectives_begun())


def _stack(thread: threading.Thread) -> list[tuple[str, int, str]]:
    """Innermost first."""
    frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001  (documented)
    frames = traceback.walk_stack(frame) if frame else ()
    return [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames]


def _is_a_bare_wait(file: str) -> bool:
    """Or the timer around one."""
    return file in (threading.__file__, timers.__file__) or f"{os.sep}concurrent{os.sep}futures{os.sep}" in file


def _bytes_moved(thread: threading.Thread) -> str:
    with suppress(OSError):  # not every kernel counts them
        return Path(f"/proc/self/task/{thread.native_id}/io").read_text()
    return ""


def culprits(standings: Sequence[Standing]) -> list[int]:
    """The ranks that wait for no other. None if all look alike, as when the network between them fails."""
    fewest: dict[str, int] = {}
    for standing in standings:
        for group, count in standing.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
    # On a GPU, a rank waits wherever it needs the device. Then only its lead in some group gives it away.
    waits = [
        (each.is_communicating, any(count > fewest[group] for group, count in each.collectives.items()))
        for each in standings
    ]
    least = min(waits)
    found = [rank for rank, each in enumerate(waits) if each == least]
    return [] if len(found) == len(standings) > 1 else found
