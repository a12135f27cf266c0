"""One optimizer step."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from hdtrain.config.schema import OptimConfig
from hdtrain.data.sample import Sample
from hdtrain.extensions import named_class
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.moe.router import relative_load, routers_of
from hdtrain.objectives.base import NEXT_TOKEN, Objective
from hdtrain.optim.muon import Muon
from hdtrain.optim.optimizer import NO_STEPS, Optimizer, StepCounts, UpdateRule
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import run_schedule
from hdtrain.step.timers import InPhase, Phase

UPDATE_RULES = {"adamw": UpdateRule, "muon": Muon}


def update_rule(optim: OptimConfig) -> UpdateRule | None:
    """None where AdamW updates all parameters."""
    rule = named_class("optim.name", optim.name, UpdateRule, UPDATE_RULES)
    return None if rule is UpdateRule else rule(optim)


@dataclass(frozen=True)
class StepResult:
    loss: float  # the objective's alone, over its count
    grad_norm: float  # before clipping
    applied: bool
    balance_loss: float | None  # mean over MoE layers, before its coefficient; 1 is even
    expert_load: torch.Tensor  # [MoE layers, experts]: rows routed. On the host
    metrics: dict[str, float]  # the objective's, over its count

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """This rank's chunks of the model, with their optimizer. The objective's reference model runs beside them."""

    def __init__(
        self,
        chunks: Sequence[HiddenDecodingModel],
        optim: OptimConfig,
        micro_batch: int,
        objective: Objective = NEXT_TOKEN,
        reference_chunks: Sequence[HiddenDecodingModel] = (),
        trainable: Trainable | None = None,
        steps: StepCounts = NO_STEPS,
    ) -> None:
        plan = chunks[0].plan
        self.chunks, self.micro_batch = chunks, micro_batch
        self.objective, self.reference_chunks = objective, reference_chunks
        self.optimizer = Optimizer(chunks, optim, trainable or Trainable(plan.model), update_rule(optim), steps)
        self.is_in_passes = False  # forward or backward: a failure then leaves all as the last step left it
        for head in (chunk.head for chunk in chunks if chunk.post_process):
            head.cross_entropy = replace(head.cross_entropy, z_loss=optim.z_loss)
        self._moe, self._moe_layers = plan.model.moe, [layer.index for layer in plan.layers if layer.moe]
        self._routers = routers_of(chunks)

    def step(
        self, samples: Sequence[Sample], lr: float, largest_norm: float = math.inf, phase: InPhase = nullcontext
    ) -> StepResult:
        """`samples` are this data-parallel rank's. Every rank gets the same result, so all skip a step or none."""
        self.is_in_passes = True
        with phase(Phase.BACKWARD):  # all that serves the gradient, but for the forward passes within
            self.optimizer.zero_grad()
            totals = run_schedule(
                self.optimizer.wrapped,
                samples,
                self.micro_batch,
                train=True,
                objective=self.objective,
                reference_chunks=self.reference_chunks,
                phase=phase,
            )
            self.is_in_passes = False
            on_device = self._summed_over_ranks(totals, self.optimizer.squared_gradient_norm())
            on_host = on_device.cpu()  # the one wait for the device
        scalars, by_expert = len(totals) + 1, (2, len(self._moe_layers), self._moe.experts)
        count, *sums, squared = on_host[:scalars].tolist()
        loss, *metrics = (value / max(count, 1) for value in sums)
        grad_norm = math.sqrt(squared)
        applied = math.isfinite(loss) and math.isfinite(grad_norm) and grad_norm <= largest_norm
        if applied:
            with phase(Phase.OPTIMIZER):
                self.optimizer.step(lr, grad_norm)
                self._follow_load(on_device[scalars:].view(by_expert)[0])
        load, terms = on_host[scalars:].view(by_expert)
        named = dict(zip(self.objective.metrics, metrics, strict=True))
        return StepResult(loss, grad_norm, applied, self._balance_loss(load, terms / max(count, 1)), load, named)

    def _follow_load(self, load: torch.Tensor) -> None:
        for router in self._routers:
            own = load[self._moe_layers.index(router.plan.index)]
            router.remember(own)
            if self.objective.updates_expert_bias and router.weight.requires_grad:
                router.rebalance(own)

    def _balance_loss(self, load: torch.Tensor, terms: torch.Tensor) -> float | None:
        """With this step's own load, also where the gradient had the last step's."""
        if not (self._moe_layers and self._moe.balance_loss):
            return None
        return (terms * relative_load(load) if self._moe.balance_over == "batch" else terms).sum(1).mean().item()

    def _summed_over_ranks(self, totals: torch.Tensor, squared_norm: torch.Tensor) -> torch.Tensor:
        """`totals`, the squared gradient norm, and the experts' load and balance terms, in one collective."""
        load, terms = by_expert = totals.new_zeros(2, len(self._moe_layers), self._moe.experts)
        for router in self._routers:
            at = self._moe_layers.index(router.plan.index)
            load[at], terms[at] = router.load, router.balance_terms
            router.load.zero_()
            router.balance_terms.zero_()
        joined = torch.cat([totals, squared_norm[None], by_expert.flatten()])
        dist.all_reduce(joined)
        return joined
