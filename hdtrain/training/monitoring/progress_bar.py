"""A progress bar on a terminal, and plain lines in a log."""

import logging
import sys
import time

from tqdm import tqdm

from hdtrain.training.callbacks import Callback, Metrics, describe_scores, with_nans
from hdtrain.training.validation import describe

log = logging.getLogger(__name__)


def _count(number: int) -> str:
    return tqdm.format_sizeof(number).replace("G", "B") if number >= 1000 else str(number)


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 24 * 60:
        return f"{minutes // 1440} d {minutes % 1440 // 60} h"
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 100 else f"{seconds:.0f} s"


class ProgressBar(Callback):
    def on_stage_start(self) -> None:
        config = self.stage.config
        self._first: tuple[int, float] | None = None  # step since the start or resume, and when it ended
        self._bar = tqdm(
            desc=config.stage.name,
            total=config.steps,
            initial=self.stage.step,
            unit="step",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def on_step(self, metrics: Metrics) -> None:
        config, line = self.stage.config, with_nans(metrics)
        self._first = self._first or (line["step"], time.monotonic())
        summary = (
            f"loss {line['loss']:.4f}, grad norm {line['grad_norm']:.3f}, lr {line['lr']:.2e}, "
            f"{line['tokens_per_second']:,.0f} tokens/s, MFU {line['mfu']:.1%}"
        )
        if not self._bar.disable:
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()
        elif line["step"] in (1, config.steps) or line["step"] % config.train.log_every == 0:
            tokens = f"{_count(line['tokens'])} of {_count(config.steps * config.step_tokens)} tokens"
            cost = f"{line['step_time']:.2f} s/step, {line['memory_gib']:.1f} GiB"
            self._log(f"{summary}, {cost}, {tokens}, {self._time_left(line, *self._first)}")
        if scores := describe_scores(metrics):
            self._log(scores)

    def on_validation(self, metrics: Metrics) -> None:
        self._log(f"validation loss {describe(with_nans(metrics))}")

    def on_stage_end(self, failed: bool) -> None:
        self._bar.close()

    def _time_left(self, line: Metrics, first: int, since: float) -> str:
        """At the pace since the first step, which compiles. That includes saving and validation."""
        step, later = line["step"], self.stage.later_steps
        pace = (time.monotonic() - since) / (step - first) if step > first else line["step_time"]
        steps = self.stage.config.steps - step
        return f"{_duration(steps * pace)} left" + f" ({_duration((steps + later) * pace)} with later stages)" * (
            later > 0
        )

    def _log(self, text: str) -> None:
        config = self.stage.config
        log.info("%s step %d/%d: %s", config.stage.name, self.stage.step, config.steps, text)
