"""Where a step's numbers go: metrics.jsonl, the trackers, and a progress bar or plain lines."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hdtrain.config.schema import Config
from hdtrain.errors import UserError
from hdtrain.training.trackers import open_trackers
from hdtrain.training.validation import describe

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
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Checkpoints are whole. Make room, and the same command goes on "
            "from the newest."
        ) from error


class Reporter:
    """Lives on rank 0."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._config, self._path = config, folder / "metrics.jsonl"
        with _writing(self._path):
            keep_lines_to(self._path, step)
            keep_lines_to(self._path.with_name(DETAILS), step)
        self._trackers = open_trackers(config, folder, step)
        self._bar = tqdm(
            desc=config.stage.name,
            total=config.steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def record(self, line: dict[str, Any]) -> None:
        # JSON has no NaN.
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
        with _writing(self._path), open(self._path, "a") as file:
            file.write(json.dumps(finite) + "\n")
        for tracker in self._trackers:
            tracker.log(line)
        self._show(line)

    def _show(self, line: dict[str, Any]) -> None:
        name, step, steps = self._config.stage.name, line["step"], self._config.steps
        summary = (
            f"loss {line['loss']:.4f}, grad norm {line['grad_norm']:.3f}, lr {line['lr']:.2e}, "
            f"{line['tokens_per_second']:,.0f} tokens/s, MFU {line['mfu']:.1%}"
        )
        if not self._bar.disable:
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        elif step in (1, steps) or step % self._config.train.log_every == 0:
            log.info("%s step %d/%d: %s", name, step, steps, summary)
        if any(key.startswith("valid_loss") for key in line):
            log.info("%s step %d/%d: validation loss %s", name, step, steps, describe(line))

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

    def close(self, failed: bool) -> None:
        self._bar.close()
        for tracker in self._trackers:
            tracker.close(failed)
