"""A file that must not change while a run reads it. No descriptor stays open, so a run can have thousands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from hdtrain.errors import UserError, require


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    """With the time of the last change of any kind, as `cp -p` and `rsync` set the other one."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class SteadyFile:
    def __init__(self, path: str) -> None:
        self.path, self._stamp = path, _stamp(os.stat(path))
        self.size = self._stamp[0]

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """What the block reads is sound only if it ends without an error."""
        try:
            with open(self.path, "rb", buffering=0) as file:
                self._check(file)
                try:
                    yield file
                finally:
                    self._check(file)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _check(self, file: BinaryIO) -> None:
        stamp = _stamp(os.fstat(file.fileno()))
        sizes = "" if stamp[0] == self.size else f", from {self.size:,} to {stamp[0]:,} bytes"
        require(
            stamp == self._stamp,
            f"{self.path} has changed since the run opened it{sizes}. Restore it; or, if only its dates or "
            "permissions have changed, give the same command again.",
        )
