"""torch's settings for a whole thread or process, which a user's program or hook may have changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

_KEPT = object()


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    plain: Any = _KEPT  # as a process starts with it; else the program's choice stands

    def put(self, value: Any) -> None:
        if value is not _KEPT and self.get() != value:
            self.set(value)


def _attribute(owner: object, name: str, plain: Any) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), plain)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None)  # even "cpu" would send every operation through Python
    if torch.get_default_device() != device:
        torch.set_default_device(device)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it has no answer once `fp32_precision` is in use
        return "highest"


_SETTINGS = (
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(torch.get_default_device, _set_default_device, torch.device("cpu")),
    *(
        _Setting(partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind), False)
        for kind in ("cpu", "cuda")
    ),
    # In this order, as each changes those after it.
    _attribute(torch.backends, "fp32_precision", "none"),
    _Setting(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _attribute(torch.backends.cuda.matmul, "fp32_precision", "none"),
    _attribute(torch.backends.mkldnn.matmul, "fp32_precision", "none"),  # type: ignore[attr-defined]
    _attribute(torch.backends.mkldnn, "enabled", True),
    _Setting(
        np.geterr,
        lambda actions: np.seterr(**actions),
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    ),
    _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    _Setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
)


@contextmanager
def torch_restored() -> Iterator[None]:
    """Around a user's code: what it leaves set is put back."""
    before = [setting.get() for setting in _SETTINGS]
    try:
        with torch.inference_mode(torch.is_inference_mode_enabled()):  # it has no setter
            _put(before)  # entering it has set the grad mode
            yield
    finally:
        _put(before)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Around our code: it computes as in a new process, and the caller gets its own settings back."""
    with torch_restored(), torch.inference_mode(False):  # which also turns gradients on
        _put([setting.plain for setting in _SETTINGS])
        yield


def _put(values: list[Any]) -> None:
    for setting, value in zip(_SETTINGS, values, strict=True):
        setting.put(value)
