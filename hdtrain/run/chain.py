"""From a command line to the checked configuration of every stage up to the target."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from hdtrain.checkpoint.manifest import DamagedCheckpoint, checkpoints, stage_folder
from hdtrain.config.checks import check_config
from hdtrain.config.compose import Draft, draft, options
from hdtrain.config.limits import check_limits
from hdtrain.config.model import ModelConfig
from hdtrain.config.overrides import did_you_mean, key_of
from hdtrain.config.schema import Config
from hdtrain.data.indexed.shards import UnfinishedShards
from hdtrain.data.loader.size import TextSize
from hdtrain.data.loader.stage import NO_TEXT, cache_folder, stage_sources
from hdtrain.errors import UserError, require
from hdtrain.families.balance import LARGEST_IMPORTED
from hdtrain.method.growth import can_grow
from hdtrain.method.plan import make_plan
from hdtrain.object_store.path import forget_listings
from hdtrain.run import migrations
from hdtrain.run.defaults import fill_open_keys
from hdtrain.run.origin import Origin, recorded_origin
from hdtrain.run.vocabulary import Vocabulary, vocabularies
from hdtrain.spec.lora import check_lora
from hdtrain.stored import StoredModel, open_checkpoint, open_finished
from hdtrain.training.changes import branch_notes, check_same_backbone
from hdtrain.training.data_loading import read_earlier, stage_tokenizer

# How to learn the text's size, where a default depends on it. Only the last writes anything: the run's cache.
Reading = Literal["unread", "estimated", "prepared"]


@dataclass(frozen=True)
class Chain:
    base: StoredModel | None  # init.checkpoint, unless the run has a checkpoint of its own and needs it no more
    stages: list[Config] = field(default_factory=list)
    origin: Origin | None = None
    choices: Sequence[str] = ()  # in words: what the open keys were given
    open: frozenset[str] = frozenset()  # the keys of the target that the command leaves open
    estimates: dict[str, TextSize] = field(default_factory=dict, compare=False)  # see `text_size`

    @property
    def newest(self) -> Path | None:
        """The run's last checkpoint, as this machine sees the folder."""
        return next(reversed(_checkpoints(self.stages)), None)

    @property
    def source(self) -> StoredModel | None:
        """What the next step starts from: the run's newest intact checkpoint, or else its base."""
        for path in reversed(_checkpoints(self.stages)):
            with suppress(DamagedCheckpoint):
                return open_checkpoint(path)
        return self.base

    def text_size(self, config: Config) -> TextSize:
        """An estimate, made once for all stages that read their text alike."""
        reading = repr((replace(config.data, seq_len=0, valid_sequences=0), config.train.seed))
        if reading not in self.estimates:
            tokenizer = stage_tokenizer(config, self.source)
            self.estimates[reading] = TextSize(config, tokenizer, read_earlier(config), prepare=False)
        return self.estimates[reading]

    def notes(self) -> list[str]:
        """What a run that has not begun takes from its base without being told."""
        moe = self.stages[0].model.moe
        if self.newest or self.base is None or self.base.checkpoint or not moe.experts:
            return []
        notes, name = [], self.stages[0].stage.name
        if 0 < moe.balance_loss == self.base.model.moe.balance_loss:
            notes.append(
                f"{name}: model.moe.balance_loss={moe.balance_loss:g} comes from the base. An imported "
                f"router_aux_loss_coef counts top_k / MoE layers for each layer, and at most {LARGEST_IMPORTED}."
            )
        if moe.expert_bias and moe.bias_rate:
            notes.append(
                f"{name}: the expert bias follows the load at model.moe.bias_rate={moe.bias_rate:g}. "
                "With 0 it stays fixed, as in Transformers."
            )
        return notes

    def warnings(self) -> list[str]:
        found, first = list[str](), self.stages[0]
        if self.newest or self.base is None:
            return found
        if first.model.family and LARGEST_IMPORTED < first.model.moe.balance_loss == self.base.model.moe.balance_loss:
            found.append(
                f"{first.stage.name} inherits model.moe.balance_loss={first.model.moe.balance_loss:g}, which may "
                f"outweigh the next-token loss. An import would set at most {LARGEST_IMPORTED}."
            )
        parent = self.base.checkpoint
        return found + (branch_notes(parent.manifest.config, first) if parent else [])


@dataclass(frozen=True)
class ChainDraft:
    """All that is known of a chain before its open keys are filled in."""

    base: StoredModel | None
    origin: Origin | None
    drafts: list[Draft]
    models: list[ModelConfig]  # of each stage, before any new tokens
    vocabularies: list[Vocabulary]

    def resolve(self, text: Reading) -> Chain:
        unsized, last = Chain(self.base, [each.config for each in self.drafts], self.origin), self.drafts[-1]

        def measure(config: Config) -> TextSize | None:
            config = self.vocabularies[-1].applied(config)
            if text == "prepared":
                require(config.data.train, NO_TEXT)
                return TextSize(config, stage_tokenizer(config, unsized.source), read_earlier(config), prepare=True)
            return unsized.text_size(config) if text == "estimated" and has_text(config) else None

        filled, choices = fill_open_keys(self.drafts, self.origin.context if self.origin else None, measure)
        parts = zip(filled, self.models, self.vocabularies, strict=True)
        stages = [vocabulary.applied(replace(config, model=model)) for config, model, vocabulary in parts]
        for config in stages:
            check_limits(config)
            check_config(config)
        names = [config.stage.name for config in stages]
        end = names.index(last.config.run.until or names[-1])
        return replace(unsized, stages=stages[: end + 1], choices=choices, open=last.open)


def resolve_chain(overrides: Sequence[str], config_dir: Path | None = None, text: Reading = "estimated") -> Chain:
    return draft_chain(overrides, config_dir).resolve(text)


def draft_chain(overrides: Sequence[str], config_dir: Path | None) -> ChainDraft:
    forget_listings()
    last = draft(overrides, config_dir=config_dir)
    if corrections := migrations.as_the_preset_was(last):
        last = draft(overrides := [*corrections, *overrides], config_dir=config_dir)
    target = last.config
    require(target.stage.name, "Say which stage to reach, such as +stage=hd4.")
    base, origin, start, inherited = None, None, None, None
    if target.init.checkpoint is not None:
        require(
            all(key_of(override) != "model" for override in overrides),
            "Give either model= or init.checkpoint=: a trained model brings its own shape.",
        )
        base, origin = _open_base(target, target.init.checkpoint)
        start = origin.extended_to(target.data.seq_len) if target.stage.extend_context else origin
        start = start.for_tuning(target) if target.is_tuning else start
        inherited = start.inherited
        own_streams = [f"stage.streams={origin.streams}"] if target.stage.keep_streams else []
        last = draft([*overrides, *own_streams], inherited=inherited, config_dir=config_dir)
    known = options("stage", config_dir)
    _check_target(last.config, origin, known)
    # `stage.…` on the command line speaks of the target alone.
    common = [override for override in overrides if key_of(override).partition(".")[0] != "stage"]
    earlier = ([f"stage=hd{streams}", *common] for streams in _earlier_streams(last.config, origin, known))
    drafts = [*(draft(each, inherited=inherited, config_dir=config_dir) for each in earlier), last]
    require(
        len(drafts) == 1 or "stage.tokens" not in last.typed_keys or not (target.train.tokens or target.train.epochs),
        "Give either train.tokens or train.epochs, for the whole chain, or stage.tokens, for its last stage.",
    )
    unsized = [each.config for each in drafts]
    models = _checked_models(unsized, start)
    names = [config.stage.name for config in unsized]
    require(target.run.until in (None, *names), f"run.until is {target.run.until}. Choose from: {', '.join(names)}.")
    if origin and not base and not _checkpoints(unsized):
        # The run's checkpoints are of other stages than these.
        base = open_finished(origin.name, "init.checkpoint", cache_folder(target))
    return ChainDraft(base, origin, drafts, models, list(vocabularies(unsized, Chain(base, unsized).source)))


def has_text(config: Config) -> bool:
    """A plan needs none, so what is wrong with it is left for training to say, but for shards that are lacking."""
    try:
        return bool(stage_sources(config)[0])
    except UnfinishedShards:
        raise
    except UserError:
        return False


def _checkpoints(stages: Sequence[Config]) -> list[Path]:
    return [path for config in stages for path in checkpoints(stage_folder(config))]


def _check_target(target: Config, origin: Origin | None, known: Sequence[str]) -> None:
    require(
        origin or not (target.stage.keep_streams or target.stage.extend_context),
        f"{target.stage.name} continues a trained model. Name it, such as init.checkpoint=runs/default/hd4.",
    )
    check_config(target)
    for name in target.stages:
        require(
            name in (*known, target.stage.name),
            f"stages.{name} names no stage.{did_you_mean(name, known)} These exist: {', '.join(known)}.",
        )
    if origin:
        require(
            can_grow(origin.streams, target.stage.streams),
            f"init.checkpoint has {origin.streams} streams, and {target.stage.name} has {target.stage.streams}. "
            f"Choose a stage with a multiple of {origin.streams}.",
        )


def _earlier_streams(target: Config, origin: Origin | None, known: Sequence[str]) -> list[int]:
    start, found = origin.streams if origin else 0, [target.stage.streams]
    for streams in sorted((int(name[2:]) for name in known if re.fullmatch(r"hd\d+", name)), reverse=True):
        if start < streams < found[0] and can_grow(streams, found[0]) and can_grow(start or 1, streams):
            found.insert(0, streams)
    return found[:-1] if target.train.progressive else []


def _checked_models(stages: Sequence[Config], start: Origin | None) -> list[ModelConfig]:
    """Each stage's, which must fit the weights of the one before."""
    models, owner = ([start.model], "init.checkpoint") if start else ([stages[0].model], "")
    for config in stages:
        model = start.overridden(config.model) if start else config.model
        check_config(replace(config, model=model))
        make_plan(model, config.hd, config.stage.streams)
        check_lora(model, config.lora)
        check_same_backbone(models[-1], model, owner)
        models.append(model)
        owner = config.stage.name
    return models[1:]


def _open_base(target: Config, name: str) -> tuple[StoredModel | None, Origin]:
    if recorded := recorded_origin(target):
        return None, migrations.as_its_release_read_it(recorded)
    try:
        base = open_finished(name, "init.checkpoint", cache_folder(target))
    except UserError:
        if guessed := migrations.origin_from_checkpoints(target, name):
            return None, guessed
        raise
    return base, migrations.with_balance_as_begun(Origin.of(name, base), base.model, target)
