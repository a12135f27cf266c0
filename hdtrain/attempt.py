"""What ranks tell the batch script of their attempt: who failed and how, and what was saved.

The script (cluster/job.sh) may have no Python, so the notes are lines in the folder that HDTRAIN_ATTEMPT names.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from hdtrain.errors import UserError, printable, without_secrets
from hdtrain.object_store.failures import StoreError

FOLDER = "HDTRAIN_ATTEMPT"
LONGEST_CAUSE = 400  # characters; the log has the rest
LONG_AT_THE_LIMIT = 10.0  # seconds

# A mistake would only come again. So would `memory`, unless the job has made progress.
Kind = Literal["mistake", "memory", "error", "signal", "hang"]
Error = TypeVar("Error", bound=BaseException)

# What a sick disk, file server or network answers. A full disk or a missing file needs a person.
_TRANSIENT = {
    *("EIO", "EREMOTEIO", "ESTALE", "EAGAIN", "EBUSY", "EINTR", "ENOMEM", "ENOLCK", "ETIMEDOUT", "ENOTCONN"),
    *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH"),
}


class Blame(NamedTuple):
    kind: Kind
    ranks: tuple[int, ...]  # none if it is not known, or is no rank's doing


def blamed(error: Error, kind: Kind | None = None, ranks: Iterable[int] | None = None) -> Error:
    """`error`, which now keeps its kind and its rank when it is sent to other ranks or becomes another's cause."""
    own = blame_for(error)
    vars(error)["_blame"] = Blame(kind or own.kind, own.ranks if ranks is None else tuple(ranks))
    return error


def blame_for(error: BaseException) -> Blame:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    for each in chain:
        if isinstance(blame := vars(each).get("_blame"), Blame):
            return blame
    is_mistake = isinstance(error, UserError) and not any(map(is_transient, chain))
    return Blame("mistake" if is_mistake else "error", (int(os.environ.get("RANK", 0)),))


def is_transient(error: BaseException) -> bool:
    if isinstance(error, StoreError):
        return error.passing
    return isinstance(error, ConnectionError | TimeoutError) or (
        isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _TRANSIENT
    )


def note_path(name: str) -> Path | None:
    """None outside a Slurm job of ours."""
    return Path(os.environ[FOLDER], name) if os.environ.get(FOLDER) else None


def has_note(name: str) -> bool:
    return os.path.exists(note_path(name) or "")


def write_note(name: str, *fields: str, mode: str = "w") -> None:
    if path := note_path(name):
        with suppress(OSError), open(path, mode, encoding="utf-8") as file:
            file.write("\t".join(printable(field) or "-" for field in fields) + "\n")


def note_failure(blame: Blame, cause: str) -> None:
    """Only the first counts. A rank that merely follows another leaves none."""
    line = " ".join(without_secrets(cause).split())[:LONGEST_CAUSE]
    write_note("failure", blame.kind, ",".join(map(str, blame.ranks)), line, mode="x")


def note_error(error: BaseException) -> None:
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    note_failure(blame_for(error), cause)


def note_checkpoint(folder: Path) -> None:
    write_note("saved", "/".join(folder.parts[-3:]))


@dataclass
class Patience:
    """How long this process may stand still."""

    timeout: float = 1800.0  # seconds of parallel.timeout_minutes, once that is known
    excuses: int = 0

    def has_run_out(self, seconds: float) -> bool:
        """A little before the timeout, at which the ranks that wait would fail with errors of their own."""
        margin = min(max(3.0, self.timeout / 50), self.timeout / 2)
        return seconds >= self.timeout - margin or (seconds >= LONG_AT_THE_LIMIT and has_note("overdue"))

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For a wait that is known to be long."""
        self.excuses += 1
        try:
            yield
        finally:
            self.excuses -= 1


patience = Patience()
