"""Whose process this is. A command may change its own for good; as a library, hdtrain puts back what it changes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

is_ours = False  # set by the `hdtrain` command


@contextmanager
def environment_restored(*names: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
