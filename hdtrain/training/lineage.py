"""Where a model comes from: its first base, and each stage since. It gets published, so it holds no path."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hdtrain.checkpoint.manifest import Manifest, checkpoints
from hdtrain.errors import UserError, require, without_secrets
from hdtrain.files import is_url
from hdtrain.hf.config import read_json
from hdtrain.hf.weights import SafetensorsWeights
from hdtrain.hub import CARD, folder_at_hand, hub_name, license_in, local_folder
from hdtrain.stored import AdaptedModel, StoredModel, open_checkpoint
from hdtrain.training.monitoring.metrics import whole_lines

VERSION = 1
FILE = "hdtrain_lineage.json"  # in an export
# Not the losses of named sets: a name may come from a path.
_PUBLISHED = re.compile(r"loss|valid_loss|valid_bpb|eval/[^/]+/[^/]+")


@dataclass(frozen=True)
class StageRecord:
    name: str
    streams: int
    objective: str | None = None
    steps: int | None = None
    tokens: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last of those steps
    eval_limit: int | None = None  # the items of each benchmark that were scored, if not all
    averaged: list[int] = field(default_factory=list)  # the steps whose mean was exported


@dataclass(frozen=True)
class Lineage:
    from_scratch: bool = False
    base: str | None = None  # its name on the hub
    license: dict[str, Any] = field(default_factory=dict)  # the base's, in the keys of a card's metadata
    left_out: list[str] = field(default_factory=list)  # of the base, in words
    vocabulary: int | None = None  # the size of the first tokenizer
    stages: list[StageRecord] = field(default_factory=list)
    version: int = VERSION

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Lineage":
        return replace(cls(**values), stages=[StageRecord(**stage) for stage in values["stages"]])

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(asdict(self), indent=2) + "\n")


def lineage_of(stored: StoredModel | None) -> Lineage:
    """Up to and including that model. A stage keeps that of its source, which may be gone when it is exported."""
    if stored is None:
        return Lineage(from_scratch=True)
    if isinstance(stored, AdaptedModel):
        before, own = lineage_of(stored.base), [StageRecord("a PEFT adapter", stored.streams)]
    elif stored.checkpoint is None:
        before, own = _of_folder(stored), []
    else:
        saved = stored.checkpoint.manifest
        recorded, own = saved.progress.lineage, [_record(stored, saved)]
        before = Lineage.from_dict(recorded) if recorded else _as_far_as_known(stored, saved)
    vocabulary = before.vocabulary or (stored.tokenizer.size if stored.tokenizer else None)
    return replace(before, vocabulary=vocabulary, stages=before.stages + own)


def _of_folder(stored: StoredModel) -> Lineage:
    if (path := stored.folder / FILE).is_file():
        try:
            values = read_json(path)
            require(values["version"] <= VERSION, "it is from a later release")
            return Lineage.from_dict(values)
        except (UserError, KeyError, TypeError) as error:
            raise UserError(f"Cannot use {path} ({error}). Delete it: it only serves the model card.") from error
    with_card = stored.folder
    with suppress(UserError):  # a cache that was filled without the card must still serve offline
        with_card = local_folder(stored.name, [CARD], stored.run_cache)
    left_out = stored.weights.left_out if isinstance(stored.weights, SafetensorsWeights) else []
    return Lineage(base=hub_name(stored.folder), license=license_in(with_card), left_out=left_out)


def _record(stored: StoredModel, saved: Manifest) -> StageRecord:
    config, progress, last = saved.config, saved.progress, dict[str, Any]()
    with suppress(OSError):  # a checkpoint may have been copied alone
        for line in whole_lines(stored.folder.parent / "metrics.jsonl"):
            if line["step"] == progress.step:
                last |= line
    is_own = last.get("total_tokens") == progress.total_tokens
    shown = (key for key in last if is_own and _PUBLISHED.fullmatch(key) and isinstance(last[key], int | float))
    objective = "custom" if ":" in config.train.objective else config.train.objective
    metrics = {without_secrets(key): last[key] for key in shown}
    counts = progress.step, progress.tokens
    return StageRecord(config.stage.name, stored.streams, objective, *counts, metrics, config.eval.limit)


def _as_far_as_known(stored: StoredModel, saved: Manifest) -> Lineage:
    """Up to 8af08a6 a checkpoint recorded none. The stages beside it tell, and its base if that is still there."""
    start = saved.config.run.dir, saved.progress.total_tokens - saved.progress.tokens
    for streams in range(stored.streams - 1, 0, -1):
        for folder in checkpoints(stored.folder.parent.parent / f"hd{streams}")[-1:]:
            with suppress(UserError):
                if ((earlier := Manifest.read(folder)).config.run.dir, earlier.progress.total_tokens) == start:
                    return lineage_of(open_checkpoint(folder))
    name = saved.config.init.checkpoint
    base = folder_at_hand(name) if name and not is_url(name) else None
    return Lineage(base=hub_name(base), license=license_in(base)) if base else Lineage(from_scratch=name is None)
