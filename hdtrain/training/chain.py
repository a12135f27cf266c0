"""From a command line to the checked configuration of every stage up to the target."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hdtrain.config.checks import check_config
from hdtrain.config.compose import compose, options
from hdtrain.config.overrides import key_of
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.method.growth import can_grow
from hdtrain.method.plan import make_plan
from hdtrain.stored import StoredModel, open_model
from hdtrain.training.changes import check_same_backbone

TRAINED_MODEL_LR = 5e-5  # a rate for training from scratch would undo what a model has learnt


@dataclass(frozen=True)
class Chain:
    base: StoredModel | None  # init.checkpoint
    stages: list[Config] = field(default_factory=list)


def stage_folder(config: Config) -> Path:
    return Path(config.run.dir).expanduser() / config.stage.name


def resolve_chain(overrides: Sequence[str], config_dir: Path | None = None) -> Chain:
    target = compose(overrides, config_dir=config_dir)
    require(target.stage.name, "Say which stage to reach, such as +stage=hd4.")
    base, inherited = None, None
    if target.init.checkpoint is not None:
        require(
            all(key_of(override) != "model" for override in overrides),
            "Give either model= or init.checkpoint=: a trained model brings its own shape.",
        )
        try:
            base = open_model(target.init.checkpoint)
        except UserError as error:
            raise UserError(f"init.checkpoint: {error}") from error
        inherited = _inherited(base)
        own_streams = [f"stage.streams={base.streams}"] if target.stage.keep_streams else []
        target = compose([*overrides, *own_streams], inherited=inherited, config_dir=config_dir)
    require(
        base or not target.stage.keep_streams,
        f"{target.stage.name} continues a trained model. Name it, such as init.checkpoint=runs/default/hd4.",
    )
    check_config(target)
    known = options("stage", config_dir)
    for name in target.stages:
        require(name in (*known, target.stage.name), f"stages.{name} names no stage. These exist: {', '.join(known)}.")

    start = base.streams if base else 0
    require(
        base is None or can_grow(start, target.stage.streams),
        f"init.checkpoint has {start} streams, and {target.stage.name} has {target.stage.streams}. "
        f"Choose a stage with a multiple of {start}.",
    )
    stages = [target]
    if target.train.progressive:
        # `stage.…` on the command line speaks of the target alone.
        common = [override for override in overrides if key_of(override).partition(".")[0] != "stage"]
        for streams in sorted((int(name[2:]) for name in known if re.fullmatch(r"hd\d+", name)), reverse=True):
            later = stages[0].stage.streams
            if start < streams < later and can_grow(streams, later) and can_grow(start or 1, streams):
                stages.insert(0, compose([f"stage=hd{streams}", *common], inherited=inherited, config_dir=config_dir))

    previous, origin = (base.model, "init.checkpoint") if base else (stages[0].model, "")
    for config in stages:
        check_config(config)
        make_plan(config.model, config.hd, config.stage.streams)
        check_same_backbone(previous, config.model, origin)
        previous, origin = config.model, config.stage.name
    return Chain(base, stages)


def _inherited(base: StoredModel) -> dict[str, Any]:
    base_lr = base.checkpoint.manifest.config.optim.base_lr if base.checkpoint else TRAINED_MODEL_LR
    hd = {name: value for name, value in asdict(base.hd).items() if name != "skip"}
    return {"model": asdict(base.model), "hd": hd, "optim": {"base_lr": base_lr}}
