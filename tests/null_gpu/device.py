"""The null GPU's counters, and the values that it can be told to give. For a process that runs on it."""

import ctypes
from contextlib import contextmanager
from typing import NamedTuple

_library = ctypes.CDLL(None)  # it is preloaded


class Counts(NamedTuple):
    launches: int  # kernels, copies, matmuls and collectives
    waits: int  # of the host for the device
    modules: int  # loaded, as each is after it has been compiled

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    return Counts(*(getattr(_library, f"null_gpu_{name}")() for name in Counts._fields))


@contextmanager
def supplying(array):
    """A read from the device that has the size of this numpy array gets its values."""
    _library.null_gpu_supply(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))
    try:
        yield
    finally:
        _library.null_gpu_supply(None, ctypes.c_size_t(0))
