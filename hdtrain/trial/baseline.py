"""A trial's verdict on runs that were started by hand: each that added streams, against its baseline among them."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from hdtrain.config.compose import compose
from hdtrain.config.convert import as_literal, differences
from hdtrain.config.overrides import quoted
from hdtrain.config.recipe import listed_values, recipe, recipe_differences
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.config.sweep import path_override
from hdtrain.errors import UserError
from hdtrain.report.runs import Run, by_kind
from hdtrain.report.tables import seed_groups
from hdtrain.run.origin import Origin, recorded_origin
from hdtrain.training.changes import changed_training
from hdtrain.trial.arms import TrialRun
from hdtrain.trial.matching import unasked_differences
from hdtrain.trial.verdict import Curve, measured
from hdtrain.trial.wording import verdict_in_words

# A baseline may differ in the method's own keys, and in those that the recipe has by what they come to.
_OF_THE_STREAMS = ("stage.", "train.progressive", "train.table_noise")
_OF_THE_LAYERS = ("hd.", "model.mirror_layers")
_IN_THE_RECIPE = (
    "train.steps",
    "train.tokens",
    "train.epochs",
    "optim.lr",
    "optim.base_lr",
    "optim.warmup",
    "optim.schedule_over",
)
_AS_THE_RUN = ("data.seq_len", "train.global_batch", "data.valid_sequences", "train.valid_every")
_OF_ONE_RUN = ("run.", "chain.", "stages", "checkpoint.mirror", "cluster.", "parallel.")


@dataclass(frozen=True)
class _Stored:
    """A run that has a checkpoint."""

    run: Run

    @cached_property
    def stages(self) -> list[Config]:
        """As they lie now: a folder may have moved, and an earlier stage's checkpoints may be gone."""
        configs, last = [], self.run.config
        for stage in self.run.stages:
            assert last is not None
            own = (
                stage.manifest.config if stage.manifest else replace(last, train=replace(last.train, steps=stage.steps))
            )
            place = replace(own.run, dir=str(stage.folder.parent))
            configs.append(redacted(replace(own, run=place, stage=replace(own.stage, name=stage.name))))
        return configs

    @property
    def config(self) -> Config:
        return self.stages[-1]

    @cached_property
    def origin(self) -> Origin | None:
        return recorded_origin(self.config)

    @property
    def base_streams(self) -> int:
        if self.config.stage.keep_streams:
            return self.run.streams
        expansion = not self.run.lacks_its_start and self.run.stages[0].expansion
        return self.origin.streams if self.origin else expansion["from_streams"] if expansion else 1

    @property
    def adds_streams(self) -> bool:
        return self.run.streams > self.base_streams or len(self.config.chain.steps) > 1

    @property
    def is_finished(self) -> bool:
        last = self.run.stages[-1]
        return bool(last.manifest and last.manifest.finished) and last.name not in list(self.config.chain.steps)[:-1]

    def has_base_of(self, other: "_Stored") -> bool:
        """By its weights, or else by its name."""
        own, its = (
            {stage.manifest.progress.base for stage in each.run.stages if stage.manifest} for each in (self, other)
        )
        return bool(own & its - {None}) or "init.checkpoint" not in changed_training(other.config, self.config)


def answers(runs: Sequence[Run]) -> Iterator[str]:
    """Runs that differ only in their seed are judged together."""
    for run in (run for run in runs if run.config is None):
        yield f"\n{run.name} has no checkpoint yet, so it cannot be matched with another run."
    for alike in by_kind([run for run in runs if run.config]).values():
        arms = [[_Stored(alike[index]) for index in group] for group in seed_groups(alike)]
        plain = [arm for arm in arms if not arm[0].adds_streams]
        for arm in (arm for arm in arms if arm[0].adds_streams):
            first = arm[0]
            rivals = [_paired(arm, other) for other in plain if first.has_base_of(other[0])]
            if rivals:
                yield from _answer(min(rivals, key=lambda pairs: len(_other_keys(*pairs[0]))))
            else:
                yield f"\nNot known for {_named(arm)}: no run in this report is its baseline, from the same model."
                yield from _remedy(first)


def _named(arm: Sequence[_Stored]) -> str:
    return arm[0].run.name + f" ({len(arm)} seeds)" * (len(arm) > 1)


def _paired(arm: Sequence[_Stored], other: Sequence[_Stored]) -> list[tuple[_Stored, _Stored]]:
    pairs = [(mine, theirs) for mine in arm for theirs in other if mine.config.train.seed == theirs.config.train.seed]
    return pairs or [(arm[0], other[0])]


def _other_keys(mine: _Stored, baseline: _Stored) -> list[str]:
    """Of any stage that has a checkpoint."""
    found, theirs = dict[str, list[Any]](), baseline.config
    for config in (config for config, stage in zip(mine.stages, mine.run.stages, strict=True) if stage.manifest):
        found |= recipe_differences([config, theirs])
        for key, values in changed_training(config, theirs).items():
            if key not in recipe(config) and not key.startswith(
                (*_OF_THE_STREAMS, *_OF_THE_LAYERS, *_IN_THE_RECIPE, "init.")
            ):
                found[key] = list(values)
    return [f"they differ in {listed_values({name: values})}" for name, values in found.items()]


def _answer(pairs: Sequence[tuple[_Stored, _Stored]]) -> Iterator[str]:
    arm, control = zip(*pairs, strict=True)
    unmatched = _other_keys(*pairs[0])
    result: dict[str, Any] = {"arm": _named(arm), "gap": None, "recipe_differences": ""}
    if unfinished := [each.run.name for each in (*arm, *control) if not each.is_finished]:
        result["verdict"] = f"no verdict until {unfinished[0]} has finished"
    else:
        unmatched += dict.fromkeys(each for mine, its in pairs for each in unasked_differences(mine.config, its.config))
        result |= _compared(arm, control)
    if arm[0].run.lacks_its_start:
        result["flops_ratio"] = None
    yield from verdict_in_words(result | {"unmatched": unmatched}, _named(control))
    if unmatched:
        yield from _remedy(arm[0])
    elif result["gap"] is not None:
        yield "  The two are matched: they have the same base, text, order, tokens and schedule."


def _compared(*arms: Sequence[_Stored]) -> dict[str, Any]:
    try:
        mine, theirs = ([Curve.read(TrialRun([], each.stages)) for each in arm] for arm in arms)
    except (UserError, FileNotFoundError):
        return {"verdict": "no verdict, as one lacks its last validation in validation.jsonl"}
    if len({curve.text for curve in (*mine, *theirs)}) > 1:
        return {"verdict": "no verdict, as they were validated on different text"}
    return measured(mine, theirs)


def _remedy(stored: _Stored) -> Iterator[str]:
    config, streams = stored.config, stored.base_streams
    defaults = compose(["+stage=hd1"], inherited=stored.origin.inherited if stored.origin else None)
    left_out: tuple[str, ...] = (*_OF_THE_STREAMS, *_IN_THE_RECIPE, *_OF_ONE_RUN)
    if config.init.checkpoint:  # it brings its own shape, and the tokenizer adds its rows
        left_out += (*_OF_THE_LAYERS, "model.vocab" if stored.origin else "model.")
    keys = {key: new for key, (_, new) in differences(defaults, config).items() if not key.startswith(left_out)}
    keys |= {key: attrgetter(key)(config) for key in _AS_THE_RUN}
    keys |= {"train.steps": config.chain_steps, "optim.lr": config.peak_lr, "optim.warmup_steps": config.warmup_steps}
    keys |= {"stage.streams": streams, "train.progressive": False} if streams > 1 else {}
    words = [f"{key}={_typed(as_literal(value))}" for key, value in keys.items() if value != {}]
    words.append(path_override("run.dir", f"{os.path.relpath(config.run.dir)}-baseline"))
    yield "  Train one with the keys of its last stage, in any layout, and name both runs to hdtrain report:"
    yield "  " + shlex.join(["hdtrain", "train", "+stage=hd1", *words])


def _typed(value: Any) -> str:
    """As on a command line."""
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return value if re.fullmatch(r"[A-Za-z_./][\w./:*-]*", value) else quoted(value)
    return json.dumps(value)
