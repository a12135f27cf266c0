"""What run folders hold. A run may still be training: nothing here writes or locks."""

import json
import math
import os
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hdtrain.checkpoint.manifest import Manifest, checkpoints, newest_manifest
from hdtrain.checkpoint.rollbacks import ASIDE
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require

METRICS = "metrics.jsonl"
COLUMNS = (  # that every stage has, beside whatever its lines hold
    *("step", "tokens", "total_tokens", "flops", "total_flops", "loss", "valid_loss", "valid_bpb", "skipped"),
    *("tokens_per_second", "mfu", "memory_gib"),
)


@dataclass(frozen=True)
class StageRecord:
    folder: Path
    columns: dict[str, np.ndarray]  # a value for each step; NaN where a line has none
    manifest: Manifest | None  # None before the first checkpoint
    expansion: dict[str, Any] | None
    expert_load: dict[str, Any] | None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_in_chain(self) -> bool:
        return not self.manifest.config.stage.keep_streams if self.manifest else bool(re.match(r"hd\d", self.name))

    @property
    def kind(self) -> str:
        """Stages of one kind can be compared. It is empty for a chain on plain text."""
        if config := self.manifest and self.manifest.config:
            kinds = {"dpo": config.data.pairs, "sft": config.data.chat, "long": config.stage.extend_context}
            if kind := next(filter(kinds.get, kinds), None):
                return kind
        return "" if self.is_in_chain else self.name

    @property
    def steps(self) -> int:
        return len(self.columns["step"])

    def start(self, unit: str) -> float:
        """The `tokens` or `flops` spent before the stage."""
        return self.columns[f"total_{unit}"][0] - self.columns[unit][0] if self.steps else self.end(unit)

    def end(self, unit: str) -> float:
        if self.steps:
            return self.columns[f"total_{unit}"][-1]
        return getattr(self.manifest.progress, f"total_{unit}") if self.manifest else math.inf

    def known(self, name: str) -> np.ndarray:
        values = self.columns.get(name, np.empty(0))
        return values[np.isfinite(values)]

    def at_expansion(self, when: str, name: str) -> float | None:
        """`when` is before or after."""
        value = (self.expansion or {}).get(when, {}).get(name)
        return value if value is not None and math.isfinite(value) else None

    def validation(self, name: str = "valid_loss") -> float | None:
        """The newest value."""
        known = self.known(name)
        return known[-1] if len(known) else self.at_expansion("after", name)


@dataclass(frozen=True)
class Run:
    """The chain of a run.dir, or one of its other stages."""

    name: str
    stages: list[StageRecord]

    @cached_property
    def config(self) -> Config | None:
        """That of the last stage with a checkpoint. One of an earlier release may hold secrets."""
        return next((redacted(stage.manifest.config) for stage in reversed(self.stages) if stage.manifest), None)

    @property
    def streams(self) -> int:
        return self.config.stage.streams if self.config else 0

    @property
    def lacks_its_start(self) -> bool:
        """Earlier stages may have been deleted, or not named."""
        return self.config is not None and self.stages[0].name in list(self.config.chain.steps)[1:]

    def names(self) -> list[str]:
        """Of all that it has logged."""
        before = (stage.expansion["before"] for stage in self.stages if stage.expansion)
        return [name for values in (*(stage.columns for stage in self.stages), *before) for name in values]


def by_kind(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Chains come first."""
    kinds: dict[str, list[Run]] = {"": []}
    for run in runs:
        kinds.setdefault(run.stages[0].kind if run.stages else "", []).append(run)
    return {kind: alike for kind, alike in kinds.items() if alike}


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run, one stage of a run, or a sweep."""
    found: dict[Path, list[Path]] = {}
    for path in paths:
        require(path.is_dir(), f"There is no folder {path}.")
        runs = _stage_folders(Path(os.path.abspath(path)))
        require(runs, f"{path} holds no {METRICS}. Name a run.dir, one of its stages, or the run.dir of a sweep.")
        found |= runs
    common = os.path.commonpath([folder.parent for folder in found])
    return [run for folder, stages in found.items() for run in _read_folder(str(folder.relative_to(common)), stages)]


def _stage_folders(path: Path) -> dict[Path, list[Path]]:
    if (path / METRICS).is_file():
        return {path: [path]}
    runs: dict[Path, list[Path]] = {}
    for file in sorted(path.glob(f"*/{METRICS}")) + sorted(path.glob(f"*/*/{METRICS}")):
        if not file.parent.name.startswith(ASIDE):
            runs.setdefault(file.parent.parent, []).append(file.parent)
    return runs


def _read_folder(name: str, folders: list[Path]) -> list[Run]:
    stages = [stage for stage in map(_read_stage, folders) if stage.steps or stage.manifest]
    stages.sort(key=lambda stage: (stage.end("tokens"), stage.manifest.config.stage.streams if stage.manifest else 0))
    chain = [stage for stage in stages if stage.is_in_chain]
    if len(chain) == len(stages) or len(stages) == 1:
        return [Run(name, stages)]
    others = [Run(f"{name}/{stage.name}", [stage]) for stage in stages if not stage.is_in_chain]
    return [Run(name, chain), *others] if chain else others


def _read_stage(folder: Path) -> StageRecord:
    return StageRecord(
        folder,
        _read_columns(folder / METRICS),
        newest_manifest(folder) if checkpoints(folder) else None,
        _read_record(folder / "expansion.json", ("from_streams", "before", "after")),
        _read_record(folder / "expert_load.json", ("step", "load")),
    )


def _read_columns(path: Path) -> dict[str, np.ndarray]:
    columns = {name: array("d") for name in COLUMNS}
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # it is being written
                break
            try:
                values = json.loads(line)
                for name in [name for name in values if name not in columns]:
                    columns[name] = array("d", [math.nan] * (number - 1))
                for name, column in columns.items():
                    column.append(math.nan if values.get(name) is None else values[name])
            except (ValueError, TypeError, AttributeError) as error:
                raise UserError(f"{path}, line {number}: this is not a line of metrics. Fix or delete it.") from error
    return {name: np.array(column) for name, column in columns.items()}


def _read_record(path: Path, keys: Sequence[str]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
        return {key: values[key] for key in keys}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it: the report can do without.") from error
