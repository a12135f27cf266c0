"""A stage's metrics on disk: metrics.jsonl, and the files beside it."""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hdtrain.errors import UserError, require

log = logging.getLogger(__name__)


DETAILS = "validation.jsonl"


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        values = json.loads(line)
        return values if line.endswith(b"\n") and isinstance(values["step"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as file:
        yield from filter(None, map(_parsed, file))


def keep_lines_to(path: Path, step: int) -> None:
    """Drops the lines of steps that will be run again, and any that a kill cut short. Earlier lines all stay."""
    with open(path, "a+b") as file:
        file.seek(0)
        read = kept = 0
        damaged = []
        for number, line in enumerate(file, 1):
            read += len(line)
            if (values := _parsed(line)) is None:
                damaged.append((read, number))
            elif values["step"] <= step:
                kept = read
        file.truncate(kept)
    if numbers := [str(number) for end, number in damaged if end <= kept]:
        log.warning(
            "%s is damaged in line %s. That stays as it is, as do the lines after it.", path, ", ".join(numbers)
        )


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        require(path.parent.exists(), f"{path.parent} is gone. With a checkpoint.mirror, the same command restores it.")
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Checkpoints are intact. Make room, and the same command goes on "
            "from the newest."
        ) from error


def as_written(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}


class Reporter:
    """Lives on rank 0. It is no callback, as checkpoints depend on it."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / "metrics.jsonl"
        with _writing(self._path):
            keep_lines_to(self._path, step)
            keep_lines_to(self._path.with_name(DETAILS), step)

    def record(self, line: dict[str, Any]) -> None:
        with _writing(self._path), open(self._path, "a") as file:
            file.write(json.dumps(as_written(line)) + "\n")

    def record_validation(self, step: int, detail: dict[str, Any]) -> None:
        path = self._path.with_name(DETAILS)
        with _writing(path), open(path, "a") as file:
            file.write(json.dumps({"step": step, **detail}) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def record_expert_load(self, step: int, shares: list[list[float]]) -> None:
        path = self._path.with_name("expert_load.json")
        with _writing(path):
            path.with_suffix(".partial").write_text(json.dumps({"step": step, "load": shares}) + "\n")
            path.with_suffix(".partial").replace(path)

    def sync(self) -> None:
        """Call before a checkpoint, which must never be ahead of the lines on disk."""
        with _writing(self._path), open(self._path, "a") as file:
            os.fsync(file.fileno())
