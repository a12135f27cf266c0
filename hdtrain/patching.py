"""For the few places where a library offers no setting."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original, was_inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
