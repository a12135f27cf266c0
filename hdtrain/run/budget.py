"""The steps of each stage of a chain, from whichever budget is given."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from hdtrain.config.compose import Draft
from hdtrain.config.schema import ChainConfig, Config
from hdtrain.data.loader.size import TextSize
from hdtrain.errors import require
from hdtrain.run import sizing
from hdtrain.run.history import History

UNSTATED_SHARE = 60_000  # of a stage whose file states none: that of hd4
ASSUMED_BUDGET = 1e11  # tokens, where there is neither a budget nor text. It gets the largest batch

Text = Callable[[], TextSize | None]  # measures the target's text, if it has any. The first call may take long


@dataclass(frozen=True)
class StageBudget:
    config: Config
    share: float  # of a chain's budget, by the stage's file
    own: float | None  # the tokens that train.steps or stage.tokens gives it

    @classmethod
    def of(cls, draft: Draft, config: Config) -> "StageBudget":
        own = None if "stage.tokens" in draft.open else config.stage.tokens
        own = own if config.train.steps is None else config.steps * config.step_tokens
        return cls(config, draft.fallback.get("stage.tokens", UNSTATED_SHARE), own)

    @property
    def name(self) -> str:
        return self.config.stage.name


@dataclass(frozen=True)
class ChainBudget:
    tokens: list[float]  # of each stage
    total: float | None = None  # that was shared out, if the budget is of the chain as a whole
    notes: Sequence[str] = ()


def rough_budget(stages: Sequence[StageBudget], text: Text) -> float:
    """The tokens to choose a batch for."""
    target = stages[-1].config
    if any(stage.config.train.steps is not None for stage in stages):
        # The batch then decides the tokens. It goes by the text, so that more steps keep it.
        steps = sum(stage.config.train.steps or 0 for stage in stages)
        return sizing.budget_of_steps(steps) if target.data.source else _tokens_of_epochs(target, text)
    if target.train.tokens or target.train.epochs:
        return target.train.tokens or _tokens_of_epochs(target, text)
    return sum(_scaled(stages, {}) or ()) or _tokens_of_epochs(target, text)


def chain_budget(stages: Sequence[StageBudget], history: History, text: Text, *, is_demo: bool) -> ChainBudget:
    target, train = stages[-1].config, stages[-1].config.train
    require(not (train.tokens and train.epochs), "Give either train.tokens or train.epochs: each is the budget.")
    if all(stage.config.train.steps is not None for stage in stages):
        return ChainBudget([stage.config.stage.tokens for stage in stages])
    if not (train.tokens or train.epochs):
        if tokens := _scaled(stages, history.planned_tokens):
            return ChainBudget(tokens)
        if is_demo:
            return ChainBudget([stage.share if stage.own is None else stage.own for stage in stages])
    total, notes = (train.tokens, []) if train.tokens else _total_of_epochs(stages, history, text)
    spent = {name: tokens for name, (_, tokens) in history.past(target).items()}
    return ChainBudget(_shared_out(stages, total, spent), total, notes)


def _total_of_epochs(stages: Sequence[StageBudget], history: History, text: Text) -> tuple[float, list[str]]:
    target = stages[-1].config
    if target.train.epochs and history.chain.budget and history.newest.config.train.epochs == target.train.epochs:
        return history.chain.budget, []  # though the text may have grown
    require(
        len({repr(stage.config.data.train) for stage in stages if stage.own != 0} - {"None"}) < 2,
        "The stages read different text, so the chain has no epochs. Give train.tokens, or each a stage.tokens.",
    )
    total = _tokens_of_epochs(target, text, padded=True)
    if (size := text()) is None:
        return total, [f"With neither a budget nor text to read, {total:,.0f} tokens are assumed."]
    about = "" if size.is_exact else "about "
    return total, [f"The budget is train.epochs={sizing.epochs(target):g} of data.train: {about}{total:,.0f} tokens."]


def _tokens_of_epochs(target: Config, text: Text, *, padded: bool = False) -> float:
    """`padded` counts the padding of conversations, which needs data.seq_len."""
    require(
        not target.data.source,
        "A data.source has no end, so it has no epochs. Give a budget: train.tokens or train.steps.",
    )
    if (size := text()) is None:
        return ASSUMED_BUDGET
    return sizing.epochs(target) * sum(size.epochs(target.data.seq_len) if padded else size.tokens)


def _scaled(stages: Sequence[StageBudget], planned: Mapping[str, float]) -> list[float] | None:
    """A stage with no budget keeps what the run planned for it, or else scales with the nearest that has one."""
    known = [planned.get(stage.name) if stage.own is None else stage.own for stage in stages]
    anchors = {at: tokens / stages[at].share for at, tokens in reversed(list(enumerate(known))) if tokens}
    if None in known and not anchors:
        return None
    return [
        round(anchors[min(anchors, key=lambda other: abs(other - at))] * stage.share) if tokens is None else tokens
        for at, (stage, tokens) in enumerate(zip(stages, known, strict=True))
    ]


def _shared_out(stages: Sequence[StageBudget], total: float, spent: Mapping[str, float]) -> list[float]:
    """The chain takes exactly the steps of one stage with that budget. `spent` is of the stages that are past."""
    shares = [stage.config.stage.tokens or (stage.share if stage.own is None else 0) for stage in stages]
    require(any(shares), "The chain's budget is shared out in proportion to stage.tokens, but all of those are 0.")
    for stage, share in zip(stages, shares, strict=True):
        require(
            stage.own is not None or share >= max(shares) / 100,
            f"The chain's budget is shared out in proportion to stage.tokens, which would leave {stage.name} almost "
            f"nothing. Set stages.{stage.name}.stage.tokens too, or set that key for no stage.",
        )
    if stages[-1].config.optim.schedule_over == "stage":
        return [round(total * share / sum(shares)) for share in shares]

    fixed = {stage.name: stage.own or 0 for stage in stages if stage.config.train.steps is not None} | dict(spent)
    free = {stage.name: share for stage, share in zip(stages, shares, strict=True) if share and stage.name not in fixed}
    left, tokens = total - sum(fixed.values()), {}
    for stage in (stage for stage in stages if stage.name in free):
        step, portion = stage.config.step_tokens, free[stage.name] / sum(free.values())
        del free[stage.name]
        steps = math.ceil(left / step)
        require(
            steps > len(free),
            f"The chain's budget of {total:,.0f} tokens leaves too few steps of {step:,} tokens for {stage.name}"
            + (f", after the {sum(spent.values()):,.0f} of {' and '.join(spent)}" if spent else "")
            + (" and the stages after it" if free else "")
            + ". Raise train.tokens or train.epochs: they count the whole chain.",
        )
        tokens[stage.name] = step * min(max(1, round(steps * portion)), steps - len(free))
        left -= tokens[stage.name]
    return [(fixed | tokens).get(stage.name, 0) for stage in stages]


def chain_of(stages: Sequence[Config], history: History) -> ChainConfig:
    """The steps and tokens of each stage: as they were for those that are past, and else as they are now."""
    entries, stored = history.past(stages[-1]), history.chain
    for config in history.from_newest(stages):
        entries.setdefault(config.stage.name, (config.steps, config.steps * config.step_tokens))
    names, target = list(stored.steps), stages[-1]
    if stored.steps.get(target.stage.name) == target.steps:  # a command that ends earlier keeps the run's schedule
        later = names[names.index(target.stage.name) + 1 :]
        entries |= {name: (stored.steps[name], stored.tokens[name]) for name in later}
    steps, tokens = zip(*entries.values(), strict=True)
    return ChainConfig(dict(zip(entries, steps, strict=True)), dict(zip(entries, map(float, tokens), strict=True)))
