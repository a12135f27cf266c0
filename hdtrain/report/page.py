"""One HTML page that needs no other file, no network and no script."""

import base64
import io
from collections.abc import Sequence
from importlib.metadata import version

import jinja2
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.report import run_figures, tables
from hdtrain.report.runs import NAMED_SET, OBJECTIVE, Run

_PALETTE = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]


def render(runs: Sequence[Run], title: str, verdict: str = "") -> str:
    """A trial's `verdict` takes the place of the warning that recipes differ, as it has that pair by pair."""
    # Seeds of one setting share a colour, so that their spread shows as a band.
    groups = tables.seed_groups(runs)
    groups = groups if len(groups) > 1 else [[index] for index in range(len(runs))]
    colours = {index: _PALETTE[at % len(_PALETTE)] for at, group in enumerate(groups) for index in group}
    coloured = [(run, colours[index]) for index, run in enumerate(runs)]
    stages = [stage for run in runs for stage in run.stages]

    figures = {"training": run_figures.training_loss(coloured), "throughput": run_figures.throughput(coloured)}
    if any(stage.validation() is not None for stage in stages):
        figures["validation"] = run_figures.validation_loss(coloured)
    if gaps := run_figures.gaps(coloured):
        figures["gaps"] = gaps
    columns = dict.fromkeys(name for stage in stages for name in stage.columns)

    def curves_of(prefix: str, label: str) -> dict[str, str]:
        found = {name.partition("/")[2] or "loss": name for name in columns if name.startswith(prefix)}
        return {title: _as_address(run_figures.named_set(coloured, name, label)) for title, name in found.items()}

    if any(len(stage.known("expert_load_max")) for stage in stages):
        figures["experts"] = run_figures.expert_extremes(coloured)
    expert_maps = [
        (index, f"{run.name}: {stage.name}, step {load['step']}", _as_address(run_figures.expert_map(load["load"])))
        for index, run in enumerate(runs)
        for stage in [stage for stage in run.stages if stage.expert_load][-1:]
        if (load := stage.expert_load)
    ]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("page.html").render(
        title=title,
        verdict=verdict,
        version=version("hdtrain"),
        colours=colours,
        comparison=tables.comparison(runs),
        differences=tables.differences(runs),
        over_seeds=tables.over_seeds(runs),
        stages=tables.stages(runs),
        validation_differences=tables.validation_differences(runs),
        recipe_differences=listed_values(recipe_differences([run.config for run in runs if run.config])),
        named_sets=curves_of(NAMED_SET, "validation loss"),
        objective_curves=curves_of(OBJECTIVE, "on held-out data"),
        objectives=sorted({stage.manifest.config.train.objective for stage in stages if stage.manifest}),
        figures={name: _as_address(figure) for name, figure in figures.items()},
        expert_maps=expert_maps,
        most_points=run_figures.MOST_POINTS,
    )


def _as_address(figure: Figure) -> str:
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
