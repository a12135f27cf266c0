"""The values of the keys that a command leaves open: those that the run began with, or else ones that fit the job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

from hdtrain.config.compose import OPEN_KEYS, Draft
from hdtrain.config.schema import ChainConfig, Config
from hdtrain.data.loader.size import TextSize
from hdtrain.data.read.records import BUILTIN
from hdtrain.errors import require
from hdtrain.run import sizing
from hdtrain.run.budget import StageBudget, Text, chain_budget, chain_of, rough_budget
from hdtrain.run.history import History
from hdtrain.spec.tensors import parameter_count

LARGEST_DEMO = 10**7  # parameters
_SIZES = ("data.seq_len", "train.global_batch", "data.valid_sequences", "train.valid_every")
_SCHEDULE = ("optim.schedule", "optim.warmup", "optim.warmup_steps", "optim.decay", "optim.final_lr_factor")
_KEPT = tuple(key for key in OPEN_KEYS if key != "stage.tokens")


def _values(config: Config, keys: Sequence[str]) -> dict[str, Any]:
    return {key: attrgetter(key)(config) for key in keys}


@dataclass(frozen=True)
class _Choices:
    """A chain's drafts, and what their open keys have got so far."""

    drafts: Sequence[Draft]
    kept: dict[str, dict[str, Any]]  # by stage; these come first
    chosen: dict[str, Any]  # for all stages
    tokens: Sequence[float] = ()  # of each stage

    def adding(self, values: dict[str, Any]) -> "_Choices":
        """A key that has a value keeps it."""
        return replace(self, chosen=self.chosen | values | self.chosen)

    def wants(self, key: str) -> bool:
        return key not in self.chosen and any(key in draft.open for draft in self.drafts)

    @property
    def stages(self) -> list[Config]:
        budgets = [{"stage.tokens": float(each)} for each in self.tokens] or [{}] * len(self.drafts)
        return [
            draft.filled(self.chosen | self.kept.get(draft.config.stage.name, {}) | budget)
            for draft, budget in zip(self.drafts, budgets, strict=True)
        ]

    @property
    def target(self) -> Config:
        return self.stages[-1]

    @property
    def budgets(self) -> list[StageBudget]:
        return [StageBudget.of(*pair) for pair in zip(self.drafts, self.stages, strict=True)]


def fill_open_keys(
    drafts: Sequence[Draft], context: int | None, measure: Callable[[Config], TextSize | None]
) -> tuple[list[Config], list[str]]:
    """Returns the stages, and in words what was chosen.

    `measure` is called only if the text's size decides something, and gives None where there is no text.
    """
    only_expands = all(StageBudget.of(draft, draft.config).own == 0 for draft in drafts)
    history = History.read([draft.config for draft in drafts], only_expands=only_expands)
    choices = _with_schedule(_at_the_start(drafts, history))
    target = choices.target
    text = cache(partial(measure, target))
    is_demo = target.data.train == BUILTIN and not target.init.checkpoint and not target.data.source

    if only_expands and not target.data.train:
        choices = choices.adding({"data.seq_len": min(sizing.UNSTATED_CONTEXT, context or sizing.UNSTATED_CONTEXT)})
    elif not is_demo:
        choices = _with_batch(choices, text, context)

    budget = chain_budget(choices.budgets, history, text, is_demo=is_demo)
    choices = replace(choices, tokens=budget.tokens)
    chain = chain_of(choices.stages, history)
    choices = _with_warmup_and_validation(choices, chain, is_demo=is_demo)

    chain = replace(chain, budget=budget.total, defaults=_for_later_commands(choices, history))
    stages = [replace(config, chain=chain) for config in choices.stages]
    return stages, [*budget.notes, *_in_words(stages[-1], drafts[-1].open, history)]


def _at_the_start(drafts: Sequence[Draft], history: History) -> _Choices:
    """What the run began with. A new one has no text unless it is the demo."""
    if history.is_binding:
        kept = {name: _values(config, _KEPT) for name, config in history.kept.items()}
        return _Choices(drafts, kept, history.defaults)
    target = drafts[-1].config
    names_text = target.data.source or any("data.train" not in draft.open for draft in drafts)
    is_large = parameter_count(target.model, 1) > LARGEST_DEMO
    return _Choices(drafts, {}, {"data.train": None} if names_text or is_large else {})


def _with_schedule(choices: _Choices) -> _Choices:
    """One for the whole chain, unless its stages are given different ones."""
    shapes = [
        {key: None if key in draft.open else value for key, value in _values(draft.config, _SCHEDULE).items()}
        for draft in choices.drafts
    ]
    differing = [key for key in _SCHEDULE if len({shape[key] for shape in shapes}) > 1]
    choices = choices.adding({"optim.schedule_over": "stage" if differing else "chain"})
    ways = {config.optim.schedule_over for config in choices.stages}
    require(len(ways) == 1, "optim.schedule_over is for the whole chain. Set it for all stages alike.")
    if ways == {"stage"}:
        return choices
    require(
        not differing,
        f"The stages share one schedule, but {' and '.join(differing)} is set for some of them alone. "
        "Set it for all, or start a run with optim.schedule_over=stage.",
    )
    if "stage.lr_factor" in (last := choices.drafts[-1]).typed_keys:
        return replace(choices, chosen=choices.chosen | {"stage.lr_factor": last.config.stage.lr_factor})
    return choices.adding({"stage.lr_factor": 1.0})


def _with_batch(choices: _Choices, text: Text, context: int | None) -> _Choices:
    if not (choices.wants("data.seq_len") or choices.wants("train.global_batch")):
        return choices
    target, budget = choices.target, rough_budget(choices.budgets, text)
    of_examples = target.data.has_examples
    if choices.wants("data.seq_len"):
        length = sizing.seq_len(target, budget, context, text() if of_examples else None)
        choices = choices.adding({"data.seq_len": length})
    batch = sizing.global_batch(budget, choices.target.data.seq_len, of_examples=of_examples)
    return choices.adding({"train.global_batch": batch})


def _with_warmup_and_validation(choices: _Choices, chain: ChainConfig, *, is_demo: bool) -> _Choices:
    target, steps, tokens = choices.target, sum(chain.steps.values()), sum(chain.tokens.values())
    if target.optim.schedule_over == "chain":
        choices = choices.adding({"optim.warmup": sizing.warmup(steps)})
    if is_demo:
        return choices
    sequences = sizing.valid_sequences(tokens, target.data.seq_len)
    return choices.adding({"data.valid_sequences": sequences, "train.valid_every": sizing.valid_every(steps)})


def _for_later_commands(choices: _Choices, history: History) -> dict[str, Any]:
    """A value that all stages were given holds for later ones too. The text is each checkpoint's own."""
    values = [_values(config, _KEPT) for config in history.from_newest(choices.stages)]
    alike = {key: value for key, value in values[0].items() if all(each[key] == value for each in values)}
    given = {key: value for key, value in alike.items() if all(key not in draft.open for draft in choices.drafts)}
    return {key: value for key, value in (choices.chosen | given).items() if key != "data.train"}


def _in_words(target: Config, open_keys: frozenset[str], history: History) -> list[str]:
    lines, values = [], _values(target, [key for key in ("data.train", *_SIZES) if key in open_keys])
    words = [f"{key}={value}" for key, value in values.items() if value is not None]
    if "optim.warmup" in open_keys and target.optim.warmup_steps is None:
        words.append(f"optim.warmup_steps={target.warmup_steps}")
    if words and target.steps:
        lines.append(f"{'As the run began' if history.is_binding else 'Chosen for this job'}: {' '.join(words)}")
    if target.schedule_steps > target.steps:
        steps, tokens = target.schedule_steps, sum(target.chain.tokens.values())
        budget = f"train.tokens={tokens:.0f}" if target.train.steps is None else f"train.steps={steps}"
        lines.append(
            f"{', '.join(target.chain.steps)} share one {target.optim.schedule} schedule of {steps:,} steps. "
            f"The matched baseline has {'the same keys' if target.chain.budget else budget}."
        )
    return lines
