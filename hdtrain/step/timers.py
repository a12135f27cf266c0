"""Where this rank's time goes: into which phase, and there into its own work or into waiting for other ranks.

Collectives make all ranks finish together, so only what is left without them tells one rank from another. On a GPU the
clock is the compute stream's, read from events that the device has already passed.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from hdtrain.distributed import world
from hdtrain.patching import replaced

# ProcessGroup's methods, whose names differ between releases of torch.
_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier)")
_READ_AT_ONCE = 64  # events


class Phase(IntEnum):
    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    BETWEEN_STEPS = 4
    VALIDATION = 5
    SAVE = 6


InPhase = Callable[[Phase], AbstractContextManager[object]]


class Lap(NamedTuple):
    """Seconds in each phase."""

    own: list[float]
    waiting: list[float]

    @classmethod
    def empty(cls) -> "Lap":
        return cls([0.0] * len(Phase), [0.0] * len(Phase))

    def whole(self, *phases: Phase) -> float:
        return sum(self.own[phase] + self.waiting[phase] for phase in phases)


class _HostEvent:
    def __init__(self, enable_timing: bool) -> None:
        self.seconds = 0.0

    def record(self, stream: None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end.seconds - self.seconds)


class Timers:
    def __init__(self) -> None:
        on_cuda = world.device().type == "cuda"
        self._new_event: Any = torch.cuda.Event if on_cuda else _HostEvent
        self._stream = torch.cuda.current_stream() if on_cuda else None
        self._thread = threading.get_ident()
        self._phase, self._is_waiting, self._lap = Phase.BETWEEN_STEPS, False, Lap.empty()
        self._marks = deque[tuple[Any, Phase, bool]]()  # an event, and what began there
        self._spare_events = list[Any]()
        self._mark()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer, self._phase = self._phase, phase
        self._mark()
        try:
            yield
        finally:
            self._phase = outer
        self._mark()  # not after an error, which a failed device would replace by its own

    @contextmanager
    def timing_waits(self) -> Iterator[None]:
        """Megatron, Transformer Engine and a user's code all communicate through these methods of torch's."""
        with ExitStack() as patches:
            if dist.get_world_size() > 1:
                names = filter(_COLLECTIVE.match, list(vars(dist.ProcessGroup)))
                for owner, name in [(dist.Work, "wait"), *((dist.ProcessGroup, name) for name in names)]:
                    patches.enter_context(replaced(owner, name, self.as_wait(getattr(owner, name))))
            yield

    def lap(self) -> Lap:
        """Waits for the device, and returns the time since the last call."""
        self._mark()
        world.synchronize()
        self._read(len(self._marks) - 1)
        lap, self._lap = self._lap, Lap.empty()
        return lap

    def as_wait(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            # An asynchronous call costs only its wait. Autograd has a thread of its own on a GPU, and so has a save.
            is_ours = threading.get_ident() == self._thread or torch._C._current_graph_task_id() >= 0  # noqa: SLF001
            if not is_ours or getattr(options.get("opts", arguments[-1]), "asyncOp", False):
                return method(*arguments, **options)
            self._is_waiting = True
            self._mark()
            try:
                result = method(*arguments, **options)
            finally:
                self._is_waiting = False
            self._mark()
            return result

        return timed

    def _mark(self) -> None:
        event = self._spare_events.pop() if self._spare_events else self._new_event(enable_timing=True)
        event.record(self._stream)
        self._marks.append((event, self._phase, self._is_waiting))
        # Reading as the device goes on keeps the events few, and leaves little for the end of a step, when it idles.
        if len(self._marks) % _READ_AT_ONCE == 0:
            while len(self._marks) > _READ_AT_ONCE and self._marks[_READ_AT_ONCE][0].query():
                self._read(_READ_AT_ONCE)

    def _read(self, count: int) -> None:
        for _ in range(count):
            start, phase, is_waiting = self._marks.popleft()
            (self._lap.waiting if is_waiting else self._lap.own)[phase] += start.elapsed_time(self._marks[0][0]) / 1000
            self._spare_events.append(start)
