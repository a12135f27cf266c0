"""For the few places where a library offers no setting."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    # As it is stored: `getattr` gives a pybind11 method as a function that no longer binds.
    was_inherited, original = name not in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
