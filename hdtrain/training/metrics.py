"""Where a step's numbers go: metrics.jsonl, and a progress bar or plain lines."""

import json
import logging
import math
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hdtrain.config.schema import Config
from hdtrain.training.validation import describe

log = logging.getLogger(__name__)


def keep_lines_to(path: Path, step: int) -> None:
    """Drops the lines of steps that will be run again, and any that a kill cut short."""
    with open(path, "a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError):
                break
            size += len(line)
        file.truncate(size)


class Reporter:
    """Lives on rank 0."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._config = config
        keep_lines_to(folder / "metrics.jsonl", step)
        self._file = open(folder / "metrics.jsonl", "a", buffering=1)  # noqa: SIM115  (see close)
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
        self._file.write(json.dumps(finite) + "\n")
        name, step, steps = self._config.stage.name, line["step"], self._config.steps
        speed = self._config.step_tokens / line["step_time"]
        summary = (
            f"loss {line['loss']:.4f}, grad norm {line['grad_norm']:.3f}, lr {line['lr']:.2e}, {speed:,.0f} tokens/s"
        )
        if not self._bar.disable:
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        elif step in (1, steps) or step % self._config.train.log_every == 0:
            log.info("%s step %d/%d: %s", name, step, steps, summary)
        if "valid_loss" in line:
            log.info("%s step %d/%d: validation loss %s", name, step, steps, describe(line))

    def sync(self) -> None:
        """Call before a checkpoint, which must never be ahead of the lines on disk."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._bar.close()
        self._file.close()
