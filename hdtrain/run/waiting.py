"""Long waits that no timeout takes for a hang: the ranks keep meeting. A process that has joined none is alone."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from hdtrain.attempt import patience
from hdtrain.distributed import world
from hdtrain.training.saver import on_any_rank

Result = TypeVar("Result")

MEETING_SECONDS = 0.1


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_ranks()[0] == 0


def wait_for_all(is_done: Callable[[], bool], is_cut_short: Callable[[], bool] = lambda: False) -> None:
    """Until every rank is done, or any is cut short."""
    with patience.excused():
        while True:
            flags = not is_done(), is_cut_short()
            is_busy, must_leave = on_any_rank(*flags) if dist.is_initialized() else flags
            if must_leave or not is_busy:
                return
            time.sleep(MEETING_SECONDS)


def in_a_thread(action: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's, it never holds up the process's exit."""
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="restore", daemon=True).start()
    return outcome


def together(action: Callable[[], Result]) -> list[Result]:
    """As `world.together`, for an action that may take hours."""
    outcome = in_a_thread(action)
    wait([outcome], MEETING_SECONDS)
    wait_for_all(outcome.done)
    return world.together(outcome.result) if dist.is_initialized() else [outcome.result()]


def on_first_rank(action: Callable[[], Result]) -> Result:
    return together(lambda: [action()] if is_first_rank() else [])[0][0]
