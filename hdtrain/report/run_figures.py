"""The figures of the report. They hold no text of the user's: the page names the colours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from hdtrain.config.schema import Config
from hdtrain.report.drawing import panels
from hdtrain.report.runs import Run, StageRecord

Coloured = Sequence[tuple[Run, str]]

MOST_POINTS = 200  # of one stage's line
_AXES = {"tokens": "tokens", "flops": "training FLOPs"}


def binned(stage: StageRecord, name: str, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Means over equal runs of steps, leaving out steps that have no value."""
    known = np.isfinite(stage.columns[name])
    x, y = stage.columns[f"total_{unit}"][known], stage.columns[name][known]
    if len(x) <= MOST_POINTS:
        return x, y
    x, y = (np.array([part.mean() for part in np.array_split(values, MOST_POINTS)]) for values in (x, y))
    return x, y


def _curves(panel: Any, runs: Coloured, name: str, unit: str, **style: Any) -> None:
    for run, colour in runs:
        for stage in (stage for stage in run.stages if name in stage.columns):
            x, y = binned(stage, name, unit)
            panel.plot(x, y, **{"color": colour, "linewidth": 1, "marker": "." if len(x) == 1 else None} | style)
    panel.set_xlabel(_AXES[unit])
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.xaxis.set_major_locator(MaxNLocator(6))


def _label(config: Config) -> str:
    if config.train.objective in ("distill", "dpo"):
        return config.train.objective
    return "sft" if config.data.chat else "long" if config.stage.extend_context else f"n={config.stage.streams}"


def _boundaries(panel: Any, runs: Coloured, unit: str) -> None:
    """A line where each later stage begins, named by its n or its purpose where there is room."""
    starts: dict[float, tuple[str, str]] = {}
    for run, colour in runs:
        for at, stage in enumerate(run.stages):
            if at or stage.expansion:
                label = _label(stage.manifest.config) if stage.manifest else ""
                known_colour, known_label = starts.get(stage.start(unit), (colour, label))
                starts[stage.start(unit)] = colour if known_colour == colour else "0.5", label * (known_label == label)
    for start, (colour, _) in starts.items():
        panel.axvline(start, color=colour, linestyle=":", linewidth=1)
    room, named = np.ptp(panel.get_xlim()) / 12, -np.inf
    for start, (_, label) in sorted(starts.items()):
        if label and start - named > room:
            panel.text(start, 1.01, label, transform=panel.get_xaxis_transform(), ha="center", size=9, color="0.35")
            named = start


def _settled_losses(stage: StageRecord) -> np.ndarray:
    """Without the first steps from random weights, which would flatten all that follows."""
    _, losses = binned(stage, "loss", "tokens")
    return losses[len(losses) // 5 :] if stage.start("tokens") == 0 and not stage.expansion else losses


def training_loss(runs: Coloured) -> Figure:
    figure, axes = panels(2)
    losses = np.concatenate([[], *(_settled_losses(stage) for run, _ in runs for stage in run.stages)])
    for panel, unit in zip(axes, _AXES, strict=True):
        _curves(panel, runs, "loss", unit)
        _boundaries(panel, runs, unit)
        panel.set_ylabel("training loss")
        if len(losses) > 1 and (margin := 0.06 * np.ptp(losses)):
            panel.set_ylim(losses.min() - margin, losses.max() + margin)
    return figure


def validation_loss(runs: Coloured) -> Figure:
    figure, axes = panels(2)
    for panel, unit in zip(axes, _AXES, strict=True):
        _curves(panel, runs, "valid_loss", unit, marker="o", ms=3.5)
        for run, colour in runs:
            for stage in run.stages:
                if stage.expansion:
                    start, (x, y) = stage.start(unit), binned(stage, "valid_loss", unit)
                    before, after = (stage.expansion[when].get("valid_loss", np.nan) for when in ("before", "after"))
                    panel.plot([start, start, *x[:1]], [before, after, *y[:1]], color=colour, linewidth=1)
                    panel.plot(start, before, "o", color=colour, ms=3.5)
                    panel.plot(start, after, "^", color=colour, ms=7, markerfacecolor="none")
        _boundaries(panel, runs, unit)
        panel.set_ylabel("validation loss")
    return figure


def named_set(runs: Coloured, column: str, label: str = "validation loss") -> Figure:
    figure, axes = panels(2)
    for panel, unit in zip(axes, _AXES, strict=True):
        _curves(panel, runs, column, unit, marker="o", ms=3.5)
        _boundaries(panel, runs, unit)
        panel.set_ylabel(label)
    return figure


def _validated(run: Run, unit: str) -> tuple[np.ndarray, np.ndarray]:
    points = [binned(stage, "valid_loss", unit) for stage in run.stages]
    return np.concatenate([[], *(x for x, _ in points)]), np.concatenate([[], *(y for _, y in points)])


def gap(run: Run, control: Run, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """The validation loss of `run` less that of `control` at the same cost, as far as the control's curve reaches."""
    (x, y), (control_x, control_y) = _validated(run, unit), _validated(control, unit)
    if not len(control_x):
        return control_x, control_y
    reached = (x >= control_x[0]) & (x <= control_x[-1])
    return x[reached], (y - np.interp(x, control_x, control_y))[reached]


def gaps(runs: Coloured) -> Figure | None:
    """Each run against the first that has its seed, or else against the first of all."""
    first_of_seed: dict[int | None, Run] = {}
    controls = [first_of_seed.setdefault(run.config.train.seed if run.config else None, run) for run, _ in runs]
    if len(first_of_seed) == len(runs):
        controls = [runs[0][0]] * len(runs)
    figure, axes = panels(2)
    drawn = False
    for panel, unit in zip(axes, _AXES, strict=True):
        for (run, colour), control in zip(runs, controls, strict=True):
            if run is not control:
                x, y = gap(run, control, unit)
                panel.plot(x, y, color=colour, linewidth=1, marker="o", ms=3.5)
                drawn |= len(x) > 0
        panel.axhline(0, color="0.4", linewidth=0.8)
        panel.set(xlabel=_AXES[unit], ylabel="validation loss less the first run's")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure if drawn else None


def throughput(runs: Coloured) -> Figure:
    figure, (speed, use) = panels(2)
    for panel, name, label in ((speed, "tokens_per_second", "tokens per second"), (use, "mfu", "MFU")):
        _curves(panel, runs, name, "tokens")
        _boundaries(panel, runs, "tokens")
        panel.set(ylabel=label, ylim=(0, None))
    speed.yaxis.set_major_formatter(EngFormatter(sep=""))
    use.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def expert_extremes(runs: Coloured) -> Figure:
    figure, axes = panels(2)
    for panel, name, label in zip(axes, ("expert_load_max", "expert_load_min"), ("busiest", "idlest"), strict=True):
        _curves(panel, runs, name, "tokens")
        _boundaries(panel, runs, "tokens")
        panel.axhline(1, color="0.4", linewidth=0.8)
        panel.set_ylabel(f"{label} expert over the mean")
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
