"""Requests to save and stop: a signal to any rank, a callback's wish, or the file that HDTRAIN_STOP_FILE names."""

import atexit
import os
import signal
import threading
from typing import Any

from hdtrain import process
from hdtrain.config.cluster import STOP_FILE


class StopRequest:
    """What has reached this rank. The ranks must still agree on the step at which they act on it."""

    def __init__(self) -> None:
        self.signalled = False
        self.requested = False  # by a callback
        self._earlier_handlers: dict[signal.Signals, Any] = {}
        # One rank looks for each machine, which spares a shared file system.
        self._file = os.environ.get(STOP_FILE) if int(os.environ.get("LOCAL_RANK", 0)) == 0 else None

    def __enter__(self) -> "StopRequest":
        self._catch(signal.SIGUSR1)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            if self.signalled and process.is_ours:
                # Launchers repeat signals, and Python drops its handlers while it shuts down.
                atexit.register(signal.signal, number, signal.SIG_IGN)
            else:
                signal.signal(number, handler or signal.SIG_DFL)

    def defer_interrupts(self) -> None:
        """Call when training begins. Until then there is nothing to save, so Ctrl-C and TERM end the process."""
        self._catch(signal.SIGINT)
        self._catch(signal.SIGTERM)

    def arrived(self) -> bool:
        return self.signalled or self.requested or self.file is not None

    @property
    def file(self) -> str | None:
        """The stop file, if it is there."""
        return self._file if self._file and os.path.exists(self._file) else None

    def _catch(self, number: signal.Signals) -> None:
        if number not in self._earlier_handlers and threading.current_thread() is threading.main_thread():
            self._earlier_handlers[number] = signal.signal(number, self._note)

    def _note(self, *unused: object) -> None:
        self.signalled = True
