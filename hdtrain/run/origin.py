"""What a run took from init.checkpoint. It keeps that, and so goes on if that model moves or changes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hdtrain.checkpoint.manifest import ORIGIN, DamagedCheckpoint, checkpoints, newest_manifest, stage_folder
from hdtrain.config.convert import from_dict
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.families.context import extended, with_tied_scales
from hdtrain.files import write_whole
from hdtrain.stored import StoredModel

VERSION = 2  # see migrations.py for 1
TRAINED_MODEL_LR = 5e-5  # a learning rate for training from scratch would undo what a model has learnt


@dataclass(frozen=True)
class Origin:
    name: str  # as init.checkpoint gave it
    streams: int
    inherited: dict[str, Any]  # keys, still open to overrides
    context: int | None = None  # that the model was made for, or else trained at
    fingerprint: str | None = None  # of its weights, when the run read them
    version: int = VERSION

    @classmethod
    def of(cls, name: str, base: StoredModel) -> "Origin":
        base_lr = base.checkpoint.manifest.config.optim.base_lr if base.checkpoint else TRAINED_MODEL_LR
        hd = {key: value for key, value in asdict(base.hd).items() if key != "skip"}
        is_from_scratch = base.checkpoint and not base.checkpoint.manifest.config.init.checkpoint
        model = base.served if is_from_scratch and base.model.max_length else base.model  # not its preset's context
        inherited = {"model": asdict(model), "hd": hd, "optim": {"base_lr": base_lr}}
        return cls(name, base.streams, inherited, max(base.model.max_length or 0, base.trained_length or 0) or None)

    @property
    def model(self) -> ModelConfig:
        return from_dict(ModelConfig, self.inherited["model"])

    def is_same(self, other: "Origin") -> bool:
        """Whichever release recorded each: an earlier one lacks the keys that came later."""
        return self.with_model(self.model) == other.with_model(other.model)

    def with_model(self, model: ModelConfig) -> "Origin":
        return replace(self, inherited=self.inherited | {"model": asdict(model)})

    def extended_to(self, length: int) -> "Origin":
        return self.with_model(extended(self.model, self.context or length, length))

    def for_tuning(self, target: Config) -> "Origin":
        """The expert bias stays, unless the run began otherwise: it moves by the step, and so reroutes other text."""
        model, folder, rate = self.model, stage_folder(target), 0.0
        for begun in filter(checkpoints, [folder] if target.stage.keep_streams else sorted(folder.parent.glob("hd*"))):
            with suppress(DamagedCheckpoint):
                rate = newest_manifest(begun).config.model.moe.bias_rate
        return (
            self.with_model(replace(model, moe=replace(model.moe, bias_rate=rate))) if model.moe.expert_bias else self
        )

    def overridden(self, model: ModelConfig) -> ModelConfig:
        """`model` is its own after a stage's keys. The RoPE scales that go with those keys follow them."""
        return with_tied_scales(self.model, model)

    def record(self, stages: Sequence[Config]) -> None:
        """In the run's folder, unless other stages there began from another model: then in that of its first stage."""
        own = list(map(stage_folder, stages))
        path = _file_of(own[0])
        is_shared = path in (_file_of(folder) for folder in _begun(own[0].parent) if folder not in own)
        if is_shared and path.is_file() and _read(path).name != self.name:
            path = own[0] / ORIGIN
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps(asdict(self), indent=1) + "\n")


def recorded_origin(config: Config) -> Origin | None:
    """That of the run which `config` continues, if the run has a checkpoint of its own to go on from."""
    own = stage_folder(config)
    begun = sorted(_begun(own.parent), key=lambda folder: folder != own)
    origins = map(_read, filter(Path.is_file, map(_file_of, begun)))
    return next((origin for origin in origins if origin.name == config.init.checkpoint), None)


def _file_of(stage: Path) -> Path:
    return stage / ORIGIN if (stage / ORIGIN).exists() else stage.parent / ORIGIN


def _begun(run_dir: Path) -> list[Path]:
    return list(filter(checkpoints, sorted(run_dir.glob("*/"))))


def _read(path: Path) -> Origin:
    try:
        values = json.loads(path.read_bytes())
        require(values["version"] <= VERSION, f"{path} is from a later release. Upgrade hdtrain.")
        return Origin(**values)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Delete it, and init.checkpoint is read again.") from error
