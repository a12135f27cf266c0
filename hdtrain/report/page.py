"""One HTML page that needs no other file, no network and no script."""

import base64
import io
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

import jinja2
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.report import forgetting, run_figures, tables
from hdtrain.report.run_figures import AXES, WIDE, curve
from hdtrain.report.runs import COLUMNS, Run, by_kind

_PALETTE = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_OPTIMIZER = {"lr": "Learning rate", "grad_norm": "Gradient norm, before clipping"}
_SPEED = {"tokens_per_second": "Tokens per second", "mfu": "MFU"}
_EXPERTS = {
    "expert_load_max": "Busiest expert over the mean",
    "expert_load_min": "Idlest expert over the mean",
    "balance_loss": "Balance loss",
}
_HAVE_A_PLACE = {*COLUMNS, *_OPTIMIZER, *_EXPERTS, *tables.IN_A_STEP, *tables.BESIDE_STEPS}
_HAVE_A_PLACE |= {"step_time", "flops_per_second", "slowest_rank"}


def render(runs: Sequence[Run], title: str, verdict: str = "") -> str:
    """Each kind of stage has a part of the page to itself."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("page.html").render(
        title=title,
        verdict=[block.splitlines() for block in verdict.split("\n\n") if block],
        has_streams=any(run.streams > 1 and run.stages[0].is_in_chain for run in runs),
        version=version("hdtrain"),
        parts={kind: _part(alike) for kind, alike in by_kind(runs).items()},
        most_points=run_figures.MOST_POINTS,
    )


def _part(runs: Sequence[Run]) -> dict[str, Any]:
    # Seeds of one setting share a colour, so that their spread shows as a band.
    groups = tables.seed_groups(runs)
    groups = groups if len(groups) > 1 else [[index] for index in range(len(runs))]
    colours = {index: _PALETTE[at % len(_PALETTE)] for at, group in enumerate(groups) for index in group}
    coloured = [(run, colours[index]) for index, run in enumerate(runs)]

    def small(captions: dict[str, str]) -> list[tuple[str, str]]:
        return _drawn((caption, curve(coloured, name)) for name, caption in captions.items())

    def against_cost(name: str, caption: str) -> list[tuple[str, str]]:
        units = list(AXES)[: len(runs)]  # FLOPs only set runs apart
        return _drawn((caption, curve(coloured, name, unit, WIDE)) for unit in units)

    measures = forgetting.measures(runs)
    names = (name for run in runs for name in run.names() if not name.startswith((*forgetting.PREFIXES, "step0/")))
    others = {name: name for name in names if name not in _HAVE_A_PLACE}
    expert_maps = [
        (f"{run.name}: {stage.name}, step {load['step']}", run_figures.expert_map(load["load"]))
        for run in runs
        for stage in [stage for stage in run.stages if stage.expert_load][-1:]
        if (load := stage.expert_load)
    ]
    return {
        "runs": [run.name for run in runs],
        "colours": colours,
        "forgotten": list(forgetting.in_words(runs)),
        "changes": {caption: [forgetting.change(run, name) for run in runs] for name, caption in measures.items()},
        "comparison": tables.comparison(runs),
        "differences": tables.differences(runs),
        "over_seeds": tables.over_seeds(runs),
        "stages": tables.stages(runs),
        "times": tables.times(runs),
        "validation_differences": tables.validation_differences(runs),
        "recipe_differences": listed_values(recipe_differences([run.config for run in runs if run.config])),
        "objectives": sorted({run.config.train.objective for run in runs if run.config}),
        "measures": small({name: caption for name, caption in measures.items() if name not in COLUMNS}),
        "validation": against_cost("valid_loss", "Validation loss"),
        "gaps": _drawn(("The gap to the control", run_figures.gaps(coloured, unit)) for unit in AXES),
        "training": against_cost("loss", "Training loss"),
        "optimizer": small(_OPTIMIZER),
        "others": small(others),
        "speed": small(_SPEED),
        "experts": small(_EXPERTS) + _drawn(expert_maps),
    }


def _drawn(figures: Iterable[tuple[str, Figure | None]]) -> list[tuple[str, str]]:
    """The caption and the address of each that has something to show."""
    return [(caption, _as_address(figure)) for caption, figure in figures if figure]


def _as_address(figure: Figure) -> str:
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
