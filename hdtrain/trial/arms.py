"""From a trial's command line to the command of each run. Arms differ only in what the user names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.config.compose import compose
from hdtrain.config.convert import flatten
from hdtrain.config.overrides import key_of
from hdtrain.config.schema import Config
from hdtrain.config.sweep import path_override, placed_below
from hdtrain.errors import UserError, prefixed, require
from hdtrain.run.chain import Reading, resolve_chain
from hdtrain.run.duration import sequence_flops
from hdtrain.training.guard import recorded_divergence
from hdtrain.trial.matching import check_same_validation

VALIDATIONS = 8  # in a run, unless train.valid_every is given: a verdict needs to see the gap move
MOST_RUNS = 200
_OF_ALL_ARMS = ("run.dir", "checkpoint.mirror", "train.seed", "stage", "stage.name", "data.valid", "data.seq_len")


@dataclass(frozen=True)
class TrialRun:
    overrides: list[str]
    stages: list[Config]

    @property
    def config(self) -> Config:
        return self.stages[-1]

    @property
    def tokens(self) -> int:
        return sum(config.steps * config.step_tokens for config in self.stages)

    @property
    def divergence(self) -> str | None:
        return recorded_divergence(*self.stages)

    @cached_property
    def flops(self) -> int:
        return sum(config.steps * config.train.global_batch * sequence_flops(config) for config in self.stages)


@dataclass(frozen=True)
class Arm:
    name: str
    own: list[str]  # the overrides that only it has
    runs: dict[int, TrialRun]  # by seed
    has_flops_of: str | None = None  # the arm whose FLOPs it was given the steps for

    @property
    def first(self) -> TrialRun:
        return next(iter(self.runs.values()))


@dataclass(frozen=True)
class Design:
    overrides: Sequence[str]
    streams: Sequence[int] = ()
    named: Sequence[Sequence[str]] = ()  # a name, then its overrides
    seeds: Sequence[int] = ()
    equal_flops: bool = False
    config_dir: Path | None = None
    text: Reading = "prepared"


def make_arms(design: Design) -> list[Arm]:
    """The first is the control. All take one stage file, and so one budget, learning rate and schedule."""
    if design.text != "unread":
        make_arms(replace(design, text="unread"))  # a mistake need not wait for the text to be tokenised
    shared, template, base_streams = _shared(design)
    streams = design.streams or (
        [base_streams] if template.stage.keep_streams else [base_streams, template.stage.streams]
    )
    own = [[f"n{n}", f"stage.streams={n}"] for n in streams]
    if template.stage.keep_streams and template.distill.teacher and not design.named:
        own.insert(0, ["no-teacher", "train.objective=next_token", "distill.teacher=null"])
    own += [_named(words, streams[-1]) for words in design.named]
    seeds, names = design.seeds or [template.train.seed], [words[0] for words in own]
    require(len(set(names)) == len(names), f"The arms are {', '.join(names)}. Give each n and each name once.")
    require(len(own) > 1, "A trial needs two arms. Give --streams 1,4, or add an --arm.")
    require(len(set(seeds)) == len(seeds), "--seeds has a seed twice.")
    require(len(own) * len(seeds) <= MOST_RUNS, f"This trial has more than {MOST_RUNS} runs.")

    def arm(name: str, *overrides: str) -> Arm:
        runs = {}
        with prefixed(f"In the arm {name}"):
            keys = _merged(shared, overrides)
            if compose(keys, config_dir=design.config_dir).train.progressive:
                keys = _merged(_with_chain_budget(shared, template, overrides), overrides)
            for seed in seeds[:1] if design.text == "unread" else seeds:
                folder = f"{name}-seed{seed}" if design.seeds else name
                command = placed_below(_merged(keys, [f"train.seed={seed}"]), template, folder)
                runs[seed] = TrialRun(command, resolve_chain(command, design.config_dir, design.text).stages)
        return Arm(name, list(overrides), runs)

    arms = [arm(*words) for words in own]
    for n in streams:
        require(
            n == base_streams or not template.stage.keep_streams,
            f"{template.stage.name} trains at the n of init.checkpoint, so there can be no arm at n={n}.",
        )
    for each in arms[1:]:
        check_same_validation(each.name, each.first.config, arms[0].first.config)
    if design.equal_flops:
        control, config = arms[0], arms[0].first.config
        rival = arms[max(1, len(streams) - 1)]
        ratio = rival.first.flops / control.first.flops
        longer = [f"train.steps={round(ratio * config.steps)}"]
        longer.append(f"train.valid_every={max(1, round(ratio * config.train.valid_every))}")
        require(f"{control.name}-equal-flops" not in names, f"{control.name}-equal-flops is the name of another arm.")
        arms.append(replace(arm(f"{control.name}-equal-flops", *control.own, *longer), has_flops_of=rival.name))
    return arms


def _shared(design: Design) -> tuple[list[str], Config, int]:
    """The overrides of all arms, what they come to, and the n of the base."""
    keys = [key_of(override) for override in design.overrides]
    require("run.dir" in keys, "Say where the trial goes, such as run.dir=runs/trial.")
    require(not (design.seeds and "train.seed" in keys), "Give either --seeds or train.seed.")
    shared = _merged(["+stage=hd4"], design.overrides)
    typed = compose(shared, config_dir=design.config_dir)
    for key in flatten(typed.stages):
        raise UserError(
            f"stages.{key} would reach only some arms. Set {key.partition('.')[2]} for all, or in an --arm."
        )
    root = Path(typed.run.dir)
    shared = _merged(shared, ["train.progressive=false"])
    if typed.data.cache_dir is None:
        shared.append(path_override("data.cache_dir", root / ".cache"))
    chain = resolve_chain(_merged(shared, _as_begun(root)), design.config_dir, design.text)
    template = replace(chain.stages[-1], run=typed.run)
    if not template.stage.keep_streams:
        template = replace(template, stage=replace(template.stage, streams=typed.stage.streams))
    require(template.steps > 0, "A trial needs at least one step. Raise its budget.")
    require(
        template.data.valid_sequences > 1 and (template.data.valid or template.data.valid_fraction),
        "A trial compares its arms on held-out text. Give data.valid or data.valid_fraction, and at least two "
        "data.valid_sequences.",
    )
    # What was chosen for the job holds for an arm that changes the text, the seed or the budget too.
    sizes = ("data.seq_len", "train.global_batch", "data.valid_sequences", "optim.schedule_over")
    pinned = [f"{key}={attrgetter(key)(template)}" for key in sizes if key in chain.open]
    if "train.valid_every" in chain.open:
        pinned.append(f"train.valid_every={-(-template.steps // VALIDATIONS)}")
    if template.train.steps is None:
        pinned += [f"stage.tokens={template.stage.tokens:.0f}", "train.tokens=null", "train.epochs=null"]
    shared = _merged(shared, pinned)
    return shared, template, chain.origin.streams if chain.origin else 1


def _with_chain_budget(shared: Sequence[str], template: Config, own: Sequence[str]) -> list[str]:
    """A progressive arm gets the control's budget for all its stages together."""
    tokens = "null" if "train.epochs" in map(key_of, own) else template.steps * template.step_tokens
    others = [override for override in shared if key_of(override) != "stage.tokens"]
    return _merged(others, ["train.steps=null", f"train.tokens={tokens}"])


def _as_begun(root: Path) -> list[str]:
    """The keys that name a plain arm which has begun, if one has: the trial keeps the defaults that it began with."""
    for folder in sorted(root.expanduser().glob("n*")):
        if (match := re.fullmatch(r"n(\d+)(?:-seed\d+)?", folder.name)) and any(map(checkpoints, folder.glob("*"))):
            return [path_override("run.dir", folder), f"stage.streams={match[1]}"]
    return []


def _named(words: Sequence[str], streams: int) -> list[str]:
    name, *overrides = words
    require(
        re.fullmatch(r"\w[\w.-]*", name) and overrides,
        f"--arm {' '.join(words)}: give a name, then its own overrides, such as --arm noise train.table_noise=0.5.",
    )
    for key in map(key_of, overrides):
        require(
            key not in _OF_ALL_ARMS and not key.startswith(("data.valid_", "stages.")),
            f"The arm {name} sets {key}, which all arms must share for their losses to be compared.",
        )
    return [name, *_merged([f"stage.streams={streams}"], overrides)]


def _merged(overrides: Sequence[str], later: Sequence[str]) -> list[str]:
    replaced = set(map(key_of, later))
    return [*(override for override in overrides if key_of(override) not in replaced), *later]
