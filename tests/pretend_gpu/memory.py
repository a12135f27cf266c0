"""Which tensors are on the pretend device."""

import os
import threading
from contextlib import contextmanager

import torch

GPU = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


class DeviceMistake(RuntimeError):
    """What CUDA, NCCL or a kernel would have refused."""


class _Destination(threading.local):
    # Where the running torch function puts new tensors. With no function running, autograd's engine is making them.
    named = None  # by its `device` argument, if it has one
    implied = True  # by its tensor arguments


destination = _Destination()


@contextmanager
def sending_to(named, implied):
    outer = destination.named, destination.implied
    destination.named, destination.implied = named, implied
    try:
        yield
    finally:
        destination.named, destination.implied = outer


def tensors(*nested):
    """Each operator asks several times, and torch's `tree_leaves` would take most of a test's time."""
    found = []
    for value in nested:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors(*(value.values() if isinstance(value, dict) else value))
    return found


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_gpu")


def put_on_device(tensor):
    tensor.untyped_storage().pretend_gpu = True
    return tensor


def names_the_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")
