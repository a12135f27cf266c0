"""torch's record of each rank's last collectives, which shows the one that a hung job waits in."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from hdtrain import process

FOLDER = "flight_recorder"
# torch reads each setting under two names, and the first wins. So ours is set only if the user has set neither.
SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
PREFIX = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
ON_TIMEOUT = "TORCH_NCCL_DUMP_ON_TIMEOUT"


def _value(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name] for name in names if name in os.environ), None)


def switch_on() -> None:
    """Before the first process group. torch 2.9 records nothing by default."""
    if _value(SIZE) is None:
        os.environ[SIZE[0]] = "2000"
    os.environ.setdefault(ON_TIMEOUT, "1")


@contextmanager
def dumps_in(run_folder: Path) -> Iterator[None]:
    """Each hang's dumps take the next free number, on which the ranks agree without a message."""
    with process.environment_restored(PREFIX[0]):
        if _value(PREFIX) is None:
            folder = run_folder.absolute() / FOLDER
            taken = (re.match(r"dump(\d+)_rank_", path.name) for path in folder.glob("dump*"))
            number = 1 + max((int(found[1]) for found in taken if found), default=0)
            os.environ[PREFIX[0]] = str(folder / f"dump{number}_rank_")
            if torch.cuda.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                with suppress(OSError):  # a finished run may be read-only
                    folder.mkdir(parents=True, exist_ok=True)  # torch would not make it
        yield


def dump(rank: int) -> Path | None:
    """What torch writes at NCCL's timeout, for a rank that ends before that."""
    if (prefix := _value(PREFIX)) is None:
        return None
    c10d, path = torch._C._distributed_c10d, Path(f"{prefix}{rank}")
    with suppress(OSError, RuntimeError):
        trace = c10d._dump_nccl_trace() if torch.cuda.is_available() else c10d._dump_fr_trace()  # type: ignore[attr-defined]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(trace)
        return path
    return None
