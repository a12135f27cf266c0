"""From a command line to the checked configuration of every stage up to the target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.config.checks import check_config
from hdtrain.config.compose import compose, options
from hdtrain.config.convert import flatten, from_dict
from hdtrain.config.model import ModelConfig
from hdtrain.config.overrides import did_you_mean, key_of
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.method.growth import can_grow
from hdtrain.method.plan import make_plan
from hdtrain.stored import StoredModel, open_checkpoint, open_model
from hdtrain.training.changes import branch_notes, check_same_backbone
from hdtrain.training.origin import Origin, recorded_origin


@dataclass(frozen=True)
class Chain:
    base: StoredModel | None  # init.checkpoint, unless the run has a checkpoint of its own and needs it no more
    stages: list[Config] = field(default_factory=list)
    origin: Origin | None = None

    def notes(self) -> list[str]:
        """For a run that has not begun."""
        parent = self.base.checkpoint if self.base else None
        if parent is None or any(checkpoints(stage_folder(config)) for config in self.stages):
            return []
        return branch_notes(parent.manifest.config, self.stages[0])


def stage_folder(config: Config) -> Path:
    return Path(config.run.dir).expanduser() / config.stage.name


def resolve_chain(overrides: Sequence[str], config_dir: Path | None = None) -> Chain:
    target = compose(overrides, config_dir=config_dir)
    require(target.stage.name, "Say which stage to reach, such as +stage=hd4.")
    base, origin, inherited = None, None, None
    if target.init.checkpoint is not None:
        require(
            all(key_of(override) != "model" for override in overrides),
            "Give either model= or init.checkpoint=: a trained model brings its own shape.",
        )
        base, origin = _open_base(target, target.init.checkpoint)
        inherited = origin.extended_to(target.data.seq_len) if target.stage.extend_context else origin.inherited
        own_streams = [f"stage.streams={origin.streams}"] if target.stage.keep_streams else []
        target = compose([*overrides, *own_streams], inherited=inherited, config_dir=config_dir)
    require(
        origin or not (target.stage.keep_streams or target.stage.extend_context),
        f"{target.stage.name} continues a trained model. Name it, such as init.checkpoint=runs/default/hd4.",
    )
    check_config(target)
    known = options("stage", config_dir)
    for name in target.stages:
        require(
            name in (*known, target.stage.name),
            f"stages.{name} names no stage.{did_you_mean(name, known)} These exist: {', '.join(known)}.",
        )

    start = origin.streams if origin else 0
    require(
        origin is None or can_grow(start, target.stage.streams),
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

    previous, owner = (
        (from_dict(ModelConfig, inherited["model"]), "init.checkpoint") if inherited else (stages[0].model, "")
    )
    for config in stages:
        check_config(config)
        make_plan(config.model, config.hd, config.stage.streams)
        check_same_backbone(previous, config.model, owner)
        previous, owner = config.model, config.stage.name
    if origin and not base and not any(checkpoints(stage_folder(config)) for config in stages):
        base = _opened(origin.name)  # the run's checkpoints are of other stages than these
    return Chain(base, stages, origin)


def _opened(name: str) -> StoredModel:
    try:
        return open_model(name)
    except UserError as error:
        raise UserError(f"init.checkpoint: {error}") from error


def _open_base(target: Config, name: str) -> tuple[StoredModel | None, Origin]:
    if (recorded := recorded_origin(target)) is not None:
        return None, recorded
    try:
        base = _opened(name)
    except UserError:
        if (guessed := _origin_from_checkpoints(target, name)) is None:
            raise
        return None, guessed
    return base, Origin.of(name, base)


def _origin_from_checkpoints(target: Config, name: str) -> Origin | None:
    """For a run that began before origins were recorded: its first stage stands in, if no key was for that alone."""
    saved = [found[-1] for folder in stage_folder(target).parent.glob("*") if (found := checkpoints(folder))]
    first = min(map(open_checkpoint, saved), key=lambda stored: stored.streams, default=None)
    if first is None or first.checkpoint is None:
        return None
    config = first.checkpoint.manifest.config
    own_keys = flatten(config.stages.get(config.stage.name, {}))
    if config.init.checkpoint != name or any(key.startswith(("model.", "hd.", "optim.base_lr")) for key in own_keys):
        return None
    # Any n that divides the first stage's gives the same stages from there on.
    return replace(Origin.of(name, first), streams=first.streams if target.stage.keep_streams else 1)
