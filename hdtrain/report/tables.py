"""The tables of the report, as text."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from hdtrain.config.convert import flatten
from hdtrain.report.runs import Run, StageRecord

NOTHING = "–"
# Where a run was kept and logged says nothing of its result.
_NOT_COMPARED = ("run.", "cluster.", "wandb.", "tensorboard.", "data.cache_dir", "chain.", "checkpoint.mirror")
_VALIDATION = ("data.train", "data.valid", "data.tokenizer", "data.seq_len", "data.text_field", "model.vocab")

IN_A_STEP = {
    **{"data_time": "Data", "forward_time": "Forward", "backward_time": "Backward"},
    **{"communication_time": "Communication", "optimizer_time": "Optimizer"},
}
BESIDE_STEPS = {"save_time": "Saving", "validation_time": "Validation", "eval_time": "Benchmarks"}


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: list[tuple[int, list[str]]]  # the index of a row's run, and its cells

    @property
    def filled(self) -> list[int]:
        """The columns that have a value."""
        return [at for at in range(len(self.header)) if any(cells[at] != NOTHING for _, cells in self.rows)]


def settings(run: Run) -> dict[str, Any]:
    return {key: value for key, value in flatten(run.config or {}).items() if _is_compared(key)}


def _is_compared(key: str) -> bool:
    return key != "stages" and not key.startswith(_NOT_COMPARED)


def differing_keys(runs: Sequence[Run]) -> list[str]:
    known = [values for values in map(settings, runs) if values]
    keys = dict.fromkeys(key for values in known for key in values)
    return [key for key in keys if any(values.get(key) != known[0].get(key) for values in known)]


def validation_differences(runs: Sequence[Run]) -> list[str]:
    """The differing keys that may give the runs other validation text."""
    keys = [key for key in differing_keys(runs) if key.startswith(_VALIDATION)]
    has_own_text = all(settings(run).get("data.valid") for run in runs)
    return [key for key in keys if key != "data.train" or not has_own_text]


def seed_groups(runs: Sequence[Run]) -> list[list[int]]:
    """The indices of runs that came as far by the same stages, and differ in nothing but train.seed."""
    groups: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        others = settings(run) | {"train.seed": None}
        history = [(stage.name, stage.steps) for stage in run.stages]
        groups.setdefault(repr((others, history)) if settings(run) else run.name, []).append(index)
    split = []
    for group in groups.values():
        seeds = {settings(runs[index]).get("train.seed") for index in group}
        split += [group] if len(seeds) == len(group) else [[index] for index in group]
    return split


def comparison(runs: Sequence[Run]) -> Table:
    header = "Run", "Stage", "State", "Tokens", "FLOPs", "Training loss", "Validation loss", "Bits per byte", "Tokens/s"
    rows = []
    for index, run in enumerate(runs):
        if not run.stages:
            rows.append((index, [run.name, NOTHING, "no step yet", *[NOTHING] * 6]))
            continue
        last = run.stages[-1]
        losses = np.concatenate([stage.known("loss") for stage in run.stages])
        cells = [
            *(run.name, last.name, _state(last), _shown(last.end("tokens"), ",.0f"), _shown(last.end("flops"), ".2e")),
            _shown(losses[-math.ceil(len(losses) / 10) :].mean() if len(losses) else None),
            *(_shown(last.validation(name)) for name in ("valid_loss", "valid_bpb")),
            _shown(_median(last, "tokens_per_second"), ",.0f"),
        ]
        rows.append((index, cells))
    return Table(header, rows)


def differences(runs: Sequence[Run]) -> Table:
    are_unlike_chains = len({len(run.stages) for run in runs}) > 1  # then a last stage's budget is not the run's
    keys = [key for key in differing_keys(runs) if not (key == "stage.tokens" and are_unlike_chains)]
    rows = [(index, [run.name, *(_setting(settings(run), key) for key in keys)]) for index, run in enumerate(runs)]
    return Table(("Run", *keys), rows if keys else [])


def over_seeds(runs: Sequence[Run]) -> Table:
    groups, rows = [group for group in seed_groups(runs) if len(group) > 1], []
    keys = [key for key in differing_keys([runs[group[0]] for group in groups]) if key != "train.seed"]
    for group in groups:
        losses = [loss for index in group for stage in runs[index].stages[-1:] if (loss := stage.validation())]
        if len(losses) > 1:
            name = (
                ", ".join(f"{key}={_setting(settings(runs[group[0]]), key)}" for key in keys)
                or f"as {runs[group[0]].name}"
            )
            figures = statistics.mean(losses), statistics.stdev(losses), min(losses), max(losses)
            rows.append((group[0], [name, str(len(losses)), *map(_shown, figures)]))
    return Table(("Setting", "Seeds", "Mean", "Standard deviation", "Lowest", "Highest"), rows)


def stages(runs: Sequence[Run]) -> Table:
    header = "Run", "Stage", "Steps", "Skipped", "Before", "After", "Jump", "At the end", "Tokens/s", "MFU", "GiB"
    rows = []
    for index, run in enumerate(runs):
        for stage in run.stages:
            before, after = (stage.at_expansion(when, "valid_loss") for when in ("before", "after"))
            jump = None if before is None or after is None else after - before
            cells = [
                *(run.name, stage.name, f"{stage.steps:,}", f"{stage.known('skipped').sum():,.0f}"),
                *(_shown(before), _shown(after), _shown(jump, "+z.4f"), _shown(stage.validation())),
                *(_shown(_median(stage, "tokens_per_second"), ",.0f"), _shown(_median(stage, "mfu"), ".1%")),
                _shown(max(stage.known("memory_gib"), default=None), ".2f"),
            ]
            rows.append((index, cells))
    return Table(header, rows)


def times(runs: Sequence[Run]) -> Table:
    """Each part's share of the time. A stage that an earlier release began counts from its first line that has them."""
    parts, rows = IN_A_STEP | BESIDE_STEPS, []
    for index, run in enumerate(runs):
        for stage in (stage for stage in run.stages if len(stage.known("forward_time"))):
            timed = np.isfinite(stage.columns["forward_time"])
            spent = {key: np.nansum(values[timed]) for key, values in stage.columns.items() if key.endswith("_time")}
            whole = sum(spent.get(key, 0) for key in ("step_time", *BESIDE_STEPS))
            shares = (_shown(spent[key] / whole if key in spent else None, ".1%") for key in parts)
            seconds = _shown(_median(stage, "step_time"), ".3g")
            rows.append((index, [run.name, stage.name, str(timedelta(seconds=round(whole))), seconds, *shares]))
    return Table(("Run", "Stage", "Time", "Seconds a step", *parts.values()), rows)


def _state(stage: StageRecord) -> str:
    if stage.manifest is None:
        return f"step {stage.steps:,}"
    finished = stage.manifest.finished and stage.steps <= stage.manifest.progress.step
    return "finished" if finished else f"step {stage.steps:,} of {stage.manifest.config.steps:,}"


def _median(stage: StageRecord, name: str) -> float | None:
    return float(np.median(known)) if len(known := stage.known(name)) else None


def _setting(values: dict[str, Any], key: str) -> str:
    return NOTHING if values.get(key) is None else str(values[key])


def _shown(value: float | None, style: str = ".4f") -> str:
    return NOTHING if value is None or not math.isfinite(value) else format(value, style)
