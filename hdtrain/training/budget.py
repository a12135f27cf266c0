"""Token budgets over the stages of a chain."""

from collections.abc import Sequence
from dataclasses import replace

from hdtrain.config.compose import compose, options
from hdtrain.config.schema import Config
from hdtrain.errors import require


def with_shared_budget(stages: Sequence[Config]) -> list[Config]:
    """Each stage's `stage.tokens` becomes its share of `train.tokens`, if that is set."""
    total, shares = stages[-1].train.tokens, sum(config.stage.tokens for config in stages)
    if total is None:
        return list(stages)
    require(shares, "train.tokens is shared out in proportion to stage.tokens, but that is 0 for every stage.")
    return [
        replace(config, stage=replace(config.stage, tokens=float(round(total * config.stage.tokens / shares))))
        for config in stages
    ]


def toy_budget_warnings(stages: Sequence[Config], to_run: Sequence[Config]) -> list[str]:
    """For the stages to run that keep the budget of our stage file, in a chain where another was given more."""
    files = [f"hd{config.stage.streams}" for config in stages]
    toys = [compose([f"stage={file}"]).stage.tokens if file in options("stage") else 0 for file in files]
    asked = [each.stage.tokens if each.train.steps is None else each.steps * each.step_tokens for each in stages]
    least = [toy or max(toys) for toy in toys]
    raised = [config.stage.name for config, tokens, toy in zip(stages, asked, least, strict=True) if tokens > toy]
    return [
        f"{config.stage.name} keeps its default budget of {toy:,.0f} tokens ({config.steps:,} "
        f"step{'s' * (config.steps != 1)}), which is only for trying things out, while {raised[-1]} has a larger one. "
        f"Set stages.{config.stage.name}.stage.tokens, or train.tokens for the whole chain."
        for config, toy in zip(stages, toys, strict=True)
        if raised and config in to_run and config.train.steps is None and 0 < toy == config.stage.tokens
    ]
