"""The look that all figures share. They avoid pyplot, so they need no display."""

from typing import Any

from matplotlib.figure import Figure


def panels(count: int, width: float = 5.4, height: float = 3.4) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes side by side."""
    figure = Figure(figsize=(width * count, height), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.set_axisbelow(True)
    return figure, axes
