"""`hdtrain.train`."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hdtrain.config.compose import compose
from hdtrain.config.overrides import key_of, quoted
from hdtrain.config.sweep import path_override
from hdtrain.data.loader.custom import DataSource, write_records
from hdtrain.data.loader.stage import cache_folder
from hdtrain.distributed import world
from hdtrain.errors import require
from hdtrain.extensions import name_of
from hdtrain.logs import log_shown
from hdtrain.objectives.base import Objective
from hdtrain.run.runner import TrainResult, checked_draft, train_chain
from hdtrain.training.callbacks import Callback
from hdtrain.training.plugins import Plugins


def train(
    overrides: Sequence[str] | str,
    *,
    objective: Objective | None = None,
    data: DataSource | Iterable[Any] | str | os.PathLike[str] | None = None,
    callbacks: Iterable[Callback] = (),
    config_dir: str | os.PathLike[str] | None = None,
) -> TrainResult:
    """Brings run.dir to the end of a stage, as `hdtrain train` does with these overrides. Every rank calls it alike.

    `data` takes the place of data.train: a DataSource, a path, or records as a JSONL file would hold them.
    """
    require(
        not isinstance(overrides, Mapping), 'Give the overrides as a list, such as ["+stage=hd4", "optim.lr=1e-4"].'
    )
    overrides = shlex.split(overrides) if isinstance(overrides, str) else list(map(str, overrides))
    callbacks, folder = list(callbacks), None if config_dir is None else Path(config_dir)
    _check_arguments(overrides, objective, data, callbacks)
    if objective is not None:
        overrides.append(f"train.objective={quoted(name_of(objective))}")
    with log_shown(), ExitStack() as held:
        if isinstance(data, DataSource):
            overrides.append(f"data.source={quoted(name_of(data))}")
        elif isinstance(data, str | os.PathLike):
            overrides.append(path_override("data.train", Path(data)))
        elif data is not None:
            config = compose(overrides, config_dir=folder)
            held.enter_context(world.joined(config.parallel.timeout_minutes))
            file = world.on_first_rank(lambda: write_records(data, cache_folder(config)))
            overrides.append(path_override("data.train", file))
        plugins = Plugins(objective, data if isinstance(data, DataSource) else None, callbacks)
        return train_chain(checked_draft(overrides, folder, plugins).resolve("prepared"), plugins)


def _check_arguments(overrides: Sequence[str], objective: object, data: object, callbacks: Sequence[object]) -> None:
    require(
        objective is None or isinstance(objective, Objective),
        f"`objective` is {objective!r}. Give an instance of a subclass of hdtrain.Objective.",
    )
    is_by_column = isinstance(data, Mapping) or hasattr(data, "columns")  # iterating would give no records
    require(
        data is None or isinstance(data, DataSource | os.PathLike) or (isinstance(data, Iterable) and not is_by_column),
        f"`data` is a {type(data).__name__}. Give an instance of a hdtrain.DataSource, a path, or a list of records.",
    )
    for callback in callbacks:
        require(
            isinstance(callback, Callback),
            f"`callbacks` has {callback!r}. Give instances of subclasses of hdtrain.Callback.",
        )
    replaced_by = {"train.objective": objective, "data.train": data, "data.source": data}
    for key in map(key_of, overrides):
        require(replaced_by.get(key) is None, f"Give either {key} or the argument that takes its place, not both.")
