"""Work beside the training loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue


class Background:
    """Runs actions in order, until one fails. Unlike an executor's, its thread never holds up the process's exit."""

    def __init__(self, name: str) -> None:
        self.error: BaseException | None = None
        self._queue: SimpleQueue[Callable[[], object] | Future[None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, action: Callable[[], object]) -> None:
        self._queue.put(action)

    def wait(self) -> None:
        """Returns when all that was submitted has run, or has been dropped after an `error`."""
        reached: Future[None] = Future()
        self._queue.put(reached)
        reached.result()

    def close(self, seconds: float) -> bool:
        """Whether the work left ended in time."""
        self._queue.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Future):
                item.set_result(None)
            elif self.error is None:
                try:
                    item()
                except BaseException as error:  # torch's CheckpointException is no Exception
                    self.error = error
            del item  # it may hold a copy of the whole training state
