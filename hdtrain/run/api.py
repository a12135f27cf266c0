"""`hdtrain.train`."""

import os
import shlex
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hdtrain.config.compose import compose
from hdtrain.config.overrides import key_of, quoted
from hdtrain.config.redaction import setting_of
from hdtrain.config.schema import Config
from hdtrain.config.sweep import path_override
from hdtrain.data.loader.custom import DataSource, write_records
from hdtrain.data.loader.source_reader import cache_folder
from hdtrain.distributed import world
from hdtrain.errors import require
from hdtrain.extensions import name_of
from hdtrain.files import is_url
from hdtrain.logs import log_shown
from hdtrain.objectives.base import Objective
from hdtrain.run.heartbeat import ranks_joined
from hdtrain.run.restore import restore_together
from hdtrain.run.runner import TrainResult, checked_draft, train_chain
from hdtrain.torch_state import plain_torch
from hdtrain.training.benchmarks import forget_tasks
from hdtrain.training.callbacks import Callback
from hdtrain.training.plugins import Plugins
from hdtrain.training.saver import between_steps, causes_raised

_training = threading.Lock()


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
    require(isinstance(callbacks, Iterable), f"`callbacks` is {callbacks!r}. Give a list of them.")
    callbacks, folder = list(callbacks), None if config_dir is None else Path(config_dir)
    _check_arguments(overrides, objective, data, callbacks)
    source = data if isinstance(data, DataSource) else None
    plugins = Plugins(objective, source, callbacks, frozenset(map(key_of, overrides)))
    if objective is not None:
        overrides.append(f"train.objective={quoted(name_of(objective))}")
    with _the_only_run(), plain_torch(), log_shown():
        restore_together([compose(overrides, config_dir=folder)])
        if isinstance(data, DataSource):
            overrides.append(f"data.source={quoted(name_of(data))}")
        elif data is not None:
            is_path = isinstance(data, str | os.PathLike)
            file: Any = data if is_path else _as_file(data, compose(overrides, config_dir=folder))  # type: ignore[arg-type]
            # A Path would take one of a URL's two slashes.
            name = file if isinstance(file, str) and is_url(file) else Path(file)
            overrides += [path_override("data.train", name), "data.source=null"]  # a config file may name one
        return train_chain(checked_draft(overrides, folder, plugins).resolve("prepared"), plugins)


@contextmanager
def _the_only_run() -> Iterator[None]:
    require(
        not world.has_layout() and _training.acquire(blocking=False),
        "hdtrain.train was called while this process trains or holds a Megatron layout, as in a callback. Call it "
        "once that has ended, or in another process.",
    )
    try:
        yield
    finally:
        forget_tasks()
        _training.release()


def _as_file(records: Iterable[Any], config: Config) -> Path:
    with ranks_joined(config.parallel.timeout_minutes), causes_raised():
        file = between_steps(lambda: write_records(records, cache_folder(config)) if dist.get_rank() == 0 else Path())
        return world.on_first_rank(lambda: file)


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
        argument = replaced_by.get(setting_of(key))
        require(argument is None, f"Give either {key} or the argument that takes its place, not both.")
