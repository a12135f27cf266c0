"""The panels of the report. They hold no text of the user's: the page has their captions, and names the colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from hdtrain.report.drawing import panels
from hdtrain.report.runs import Run, StageRecord

Coloured = Sequence[tuple[Run, str]]

MOST_POINTS = 200  # of one stage's line
AXES = {"tokens": "tokens", "flops": "training FLOPs"}
WIDE, NARROW = (5.4, 3.2), (3.7, 2.5)  # inches


def binned(stage: StageRecord, name: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Means over equal runs of steps, leaving out steps that have no value."""
    known = np.isfinite(stage.columns[name])
    x, y = stage.columns[f"total_{unit}"][known], stage.columns[name][known]
    if len(x) <= MOST_POINTS:
        return x, y
    summary = np.max if name == "grad_norm" else np.mean  # a mean would hide its spikes
    xs, ys = np.array_split(x, MOST_POINTS), np.array_split(y, MOST_POINTS)
    return np.array(list(map(np.mean, xs))), np.array(list(map(summary, ys)))


def _spent_before(run: Run, unit: str) -> float:
    """What the axis leaves out. A stage outside a chain starts at 0, whatever its base has cost."""
    return 0 if not run.stages or run.stages[0].is_in_chain else run.stages[0].start(unit)


def _panel(unit: str, size: tuple[float, float]) -> tuple[Figure, Any]:
    figure, (panel,) = panels(1, *size)
    panel.set_xlabel(AXES[unit])
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.xaxis.set_major_locator(MaxNLocator(5))
    return figure, panel


def _boundaries(panel: Any, runs: Coloured, unit: str) -> None:
    """A line where each stage of a chain takes a model over, named by its n where there is room."""
    starts: dict[float, tuple[str, str]] = {}
    for run, colour in runs:
        for at, stage in enumerate(run.stages):
            if stage.is_in_chain and (at or stage.expansion):
                label = f"n={stage.manifest.config.stage.streams}" if stage.manifest else ""
                known_colour, known_label = starts.get(stage.start(unit), (colour, label))
                starts[stage.start(unit)] = colour if known_colour == colour else "0.5", label * (known_label == label)
    for start, (colour, _) in starts.items():
        panel.axvline(start, color=colour, linestyle=":", linewidth=1)
    room, named = np.ptp(panel.get_xlim()) / 9, -np.inf
    for start, (_, label) in sorted(starts.items()):
        if label and start - named > room:
            panel.text(start, 1.01, label, transform=panel.get_xaxis_transform(), ha="center", size=9, color="0.35")
            named = start


def _settled_losses(stage: StageRecord) -> np.ndarray:
    """Without the first steps from random weights, which would flatten all that follows."""
    _, losses = binned(stage, "loss", "tokens")
    is_from_scratch = stage.start("tokens") == 0 and stage.at_expansion("before", "valid_loss") is None
    return losses[len(losses) // 5 :] if is_from_scratch else losses


def _points(stage: StageRecord, name: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """From the value of the model that the stage took over. Only the main loss shows the expansion's jump too."""
    x, y = binned(stage, name, unit) if name in stage.columns else (np.empty(0), np.empty(0))
    moments = ["before", "after"] if name == "valid_loss" or name.startswith("valid_objective") else ["before"]
    first = [value for when in moments if (value := stage.at_expansion(when, name)) is not None]
    x, y = np.append([stage.start(unit)] * len(first), x), np.append(first, y)
    return x[np.isfinite(x)], y[np.isfinite(x)]


def curve(runs: Coloured, name: str, unit: str = "tokens", size: tuple[float, float] = NARROW) -> Figure | None:
    """Of one field of metrics.jsonl, if any run has a value."""
    lines = [(run, stage, colour, *_points(stage, name, unit)) for run, colour in runs for stage in run.stages]
    if not any(len(x) for *_, x, _ in lines):
        return None
    figure, panel = _panel(unit, size)
    for run, stage, colour, x, y in lines:
        is_sparse = len(x) == 1 or name.startswith(("valid_", "eval/"))
        panel.plot(x - _spent_before(run, unit), y, color=colour, linewidth=1, marker="o" * is_sparse, ms=3)
        if name == "valid_loss" and len(x) and (after := stage.at_expansion("after", name)) is not None:
            panel.plot(x[0] - _spent_before(run, unit), after, "^", color=colour, ms=7, markerfacecolor="none")
    _boundaries(panel, runs, unit)
    if name == "loss":
        losses = np.concatenate([_settled_losses(stage) for _, stage, *_ in lines])
        if len(losses) > 1 and (margin := 0.06 * np.ptp(losses)):
            panel.set_ylim(losses.min() - margin, losses.max() + margin)
    if name in ("lr", "grad_norm", "tokens_per_second", "mfu"):
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    formats = {"lr": "{x:.3g}", "tokens_per_second": EngFormatter(sep=""), "mfu": PercentFormatter(1)}
    panel.yaxis.set_major_formatter(formats.get(name, "{x:.6g}"))
    return figure


def _validated(run: Run, unit: str) -> tuple[np.ndarray, np.ndarray]:
    points = [binned(stage, "valid_loss", unit) for stage in run.stages]
    x, y = np.concatenate([[], *(x for x, _ in points)]), np.concatenate([[], *(y for _, y in points)])
    return x - _spent_before(run, unit), y


def gap(run: Run, control: Run, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """The validation loss of `run` less that of `control` at the same cost, as far as the control's curve reaches."""
    (x, y), (control_x, control_y) = _validated(run, unit), _validated(control, unit)
    if not len(control_x):
        return control_x, control_y
    reached = (x >= control_x[0]) & (x <= control_x[-1])
    return x[reached], (y - np.interp(x, control_x, control_y))[reached]


def gaps(runs: Coloured, unit: str) -> Figure | None:
    """Each run against the first with the fewest streams, of those with its seed if seeds are shared."""
    first_of_seed: dict[int | None, Run] = {}
    runs = sorted(runs, key=lambda each: each[0].streams or np.inf)
    controls = [first_of_seed.setdefault(run.config.train.seed if run.config else None, run) for run, _ in runs]
    if len(first_of_seed) == len(runs):
        controls = [runs[0][0]] * len(runs)
    pairs = zip(runs, controls, strict=True)
    lines = [(colour, *gap(run, control, unit)) for (run, colour), control in pairs if run is not control]
    if not any(len(x) for _, x, _ in lines):
        return None
    figure, panel = _panel(unit, WIDE)
    for colour, x, y in lines:
        panel.plot(x, y, color=colour, linewidth=1, marker="o", ms=3)
    panel.axhline(0, color="0.4", linewidth=0.8)
    return figure


def expert_map(shares: list[list[float]]) -> Figure:
    """`shares` is [MoE layers, experts]."""
    figure, (panel,) = panels(1, height=2.6)
    load = np.array(shares) * len(shares[0])
    scale = TwoSlopeNorm(1, vmin=0, vmax=max(2, load.max()))
    image = panel.imshow(load, cmap="RdBu_r", norm=scale, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="load over the mean")
    panel.set(xlabel="expert", ylabel="MoE layer")
    panel.grid(False)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
