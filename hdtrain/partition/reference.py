"""A teacher or a reference beside the model that trains: its layout, and what it adds to a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.errors import require
from hdtrain.method.plan import Plan
from hdtrain.partition.flops import TRAINING_PASSES, spared_flops, training_flops
from hdtrain.partition.ranks import clashes
from hdtrain.spec.trainable import Trainable


@dataclass(frozen=True)
class ReferencePlan:
    key: str  # that names it
    plan: Plan
    keeps_hidden_states: bool  # for the objective; else only a log-probability for each token
    is_the_base: bool = False  # of the trained model, so that the two share the weights that stay frozen

    def layout(self, parallel: ParallelConfig) -> ParallelConfig:
        """It runs on the trained model's ranks and groups. Only the base has its pipeline split too."""
        parallel = parallel if self.is_the_base else replace(parallel, split="balanced")
        return parallel if self.plan.model.moe.experts else replace(parallel, ep=1, etp=None)

    def config(self, trained: Config) -> Config:
        stage = replace(trained.stage, streams=self.plan.streams)
        return replace(
            trained, model=self.plan.model, hd=self.plan.hd, stage=stage, parallel=self.layout(trained.parallel)
        )

    def check_layout(self, trained: Config, ranks: int) -> None:
        reasons = "; ".join(clashes(self.config(trained), ranks))
        require(not reasons, f"{self.key} runs in the trained model's layout, which does not fit it: {reasons}.")

    def flops(self, lengths: Sequence[int]) -> int:
        return training_flops(self.plan, lengths) // TRAINING_PASSES


def step_flops(plan: Plan, trainable: Trainable, reference: ReferencePlan | None, lengths: Sequence[int]) -> int:
    """Of training on documents of these lengths."""
    own = training_flops(plan, lengths) - spared_flops(plan, trainable, sum(lengths))
    return own + (reference.flops(lengths) if reference else 0)
