"""The figures of `hdtrain probe`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hdtrain.report.drawing import panels

Results = dict[str, Any]


def save_figures(results: Results, folder: Path) -> list[str]:
    """Returns the names of the files."""
    figures = {"similarity.png": _similarity, "attention.png": _attention, "predictions.png": _predictions}
    for name, draw in figures.items():
        draw(results).savefig(folder / name, dpi=150)
    return list(figures)


def _streams(results: Results) -> list[dict[str, Any]]:
    """The label and colour of each stream."""
    last = results["streams"] - 1
    shades = colormaps["viridis"](np.linspace(0.25, 0.85, last))
    early = [{"label": f"stream {stream}", "color": shade} for stream, shade in enumerate(shades)]
    return [*early, {"label": f"stream {last} (final)", "color": "black"}]


def _by_layer(panel: Any, results: Results) -> None:
    """Shades the layers where the loss depends on only some streams: training never shaped the others there."""
    partial = [layer["index"] for layer in results["layers"] if len(layer["needed_streams"]) < results["streams"]]
    if partial:
        ends = partial[0] - 0.5, partial[-1] + 0.5
        panel.axvspan(*ends, color="0.93", zorder=0, label="some streams unused by the loss")
    panel.set_xlabel("after layer")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))


def _similarity(results: Results) -> Figure:
    figure, (panel,) = panels(1, width=8.5)
    depths = [results["embedding"], *results["layers"]]
    layers = np.arange(-1, len(results["layers"]))
    to_final = np.array([depth["similarities"][-1] for depth in depths])
    for values, style in zip(to_final.T[:-1], _streams(results), strict=False):
        panel.plot(layers, values, color=style["color"], linewidth=1, label=f"{style['label']} and the final")
    panel.plot(layers, [depth["similarity"] for depth in depths], "o-", color="black", ms=3, label="mean of all pairs")
    _by_layer(panel, results)
    panel.xaxis.set_major_formatter(lambda layer, _: "tables" if layer == -1 else f"{layer:g}")
    panel.set(title="Similarity between the streams of a token", ylabel="cosine")
    panel.set_ylim(min(panel.get_ylim()[0], 0.99), 1.001 + 0.02 * (1 - to_final.min()))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _attention(results: Results) -> Figure:
    figure, (panel,) = panels(1, width=8.5)
    layers = results["layers"]
    indices, below = np.arange(len(layers)), np.zeros(len(layers))
    strength = [0.25 if layer["kind"] == "intra" else 1 for layer in layers]
    for shares, style in zip(np.array([layer["attention"] for layer in layers]).T, _streams(results), strict=True):
        panel.bar(indices, shares, bottom=below, color=[(style["color"], alpha) for alpha in strength])
        panel.plot([], [], "s", **style)
        below += shares
    panel.set(title="Attention of the final stream to each stream", xlabel="layer (pale: intra)", ylim=(0, 1))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.grid(False)
    figure.legend(loc="outside right upper", frameon=False, reverse=True)
    return figure


def _predictions(results: Results) -> Figure:
    figure, (left, right) = panels(2, width=6)
    for panel, name in ((left, "disagreement"), (right, "entropy")):
        by_stream = np.array([layer[name] for layer in results["layers"]]).T
        for values, style in zip(by_stream, _streams(results), strict=True):
            panel.plot(values, "o-", ms=2.5, linewidth=1.2, **style)
        _by_layer(panel, results)
    left.set_title("Top word differs from the final stream's")
    left.set_ylim(-0.002, max(0.01, left.get_ylim()[1]))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    right.set(title="Entropy through the output head", ylabel="nats")
    figure.legend(*left.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure
