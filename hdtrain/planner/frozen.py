"""A teacher or a reference beside the model that trains: its layout, and what it adds to a step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hdtrain.backbone.trainable import Trainable
from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.errors import require
from hdtrain.method.plan import Plan
from hdtrain.planner import activations
from hdtrain.planner.activations import MicroBatch
from hdtrain.planner.flops import TRAINING_PASSES, spared_flops, training_flops
from hdtrain.planner.parameters import end_parameters, layer_parameters
from hdtrain.planner.pipeline import split_layers
from hdtrain.planner.ranks import clashes


@dataclass(frozen=True)
class FrozenPlan:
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

    def weight_bytes(self, batch: MicroBatch, seq_len: int) -> list[int]:
        """On each pipeline rank. `batch` is the trained model's."""
        plan, parallel = self.plan, self.layout(batch.parallel)
        held, own = [0] * parallel.pp, batch.trainable.unfrozen if self.is_the_base else dict
        for chunk, span in enumerate(split_layers(plan, parallel, seq_len)):
            layers = (layer_parameters(plan, plan.layers[index], parallel, own) for index in span)
            held[chunk % parallel.pp] += sum(layers, end_parameters(plan, span, parallel.tp, own)).total * batch.width
        return held

    def kept_bytes(self, batch: MicroBatch, micro_batches: int) -> int:
        """On the last pipeline rank. In a pipeline it runs the whole step first."""
        per_token = self.plan.model.hidden * batch.width if self.keeps_hidden_states else activations.FLOAT32
        return batch.tokens * per_token * (micro_batches if batch.parallel.pp > 1 else 1)

    def workspace_bytes(self, batch: MicroBatch) -> float:
        """While it runs, the trained model holds no activations."""
        own = replace(batch, plan=self.plan, parallel=self.layout(batch.parallel), given_trainable=None)
        return max(
            activations.layer_activations(own, layer) + activations.waiting_gradients(own, layer)
            for layer in self.plan.layers
        )


def step_flops(plan: Plan, trainable: Trainable, frozen: FrozenPlan | None, lengths: Sequence[int]) -> int:
    """Of training on documents of these lengths."""
    own = training_flops(plan, lengths) - spared_flops(plan, trainable, sum(lengths))
    return own + (frozen.flops(lengths) if frozen else 0)
