"""One optimizer step."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from hdtrain.config.schema import OptimConfig
from hdtrain.data.sample import Sample
from hdtrain.engine.optimizer import Optimizer, UpdateRule
from hdtrain.extensions import named_class
from hdtrain.model.freezing import frozen_counters, is_among, missed_by
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.muon import Muon
from hdtrain.model.objective import NEXT_TOKEN, Objective
from hdtrain.model.pipeline import run_schedule
from hdtrain.model.router import Router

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
    """This rank's chunks of the model, with their optimizer. `frozen_chunks` are of the objective's frozen model."""

    def __init__(
        self,
        chunks: Sequence[HiddenDecodingModel],
        optim: OptimConfig,
        micro_batch: int,
        objective: Objective = NEXT_TOKEN,
        frozen_chunks: Sequence[HiddenDecodingModel] = (),
    ) -> None:
        self.chunks, self.micro_batch = chunks, micro_batch
        self.objective, self.frozen_chunks = objective, frozen_chunks
        self.optimizer = Optimizer(chunks, optim, update_rule(optim))
        plan = chunks[0].plan
        self._model, self._streams = plan.model, plan.streams
        self.missed_steps: Counter[str] = Counter()  # see `counter_of`
        # Not a method: in a cycle, the optimizer would outlast the collection that should free the weights.
        self.optimizer.missed_steps = partial(missed_by, self.missed_steps, plan.model)
        if optim.table_lr_factor != 1 or optim.table_weight_decay is not None:
            decay = optim.weight_decay if optim.table_weight_decay is None else optim.table_weight_decay
            is_embedding = partial(is_among, parts=["embeddings"], model=plan.model)
            self.optimizer.add_parameter_group(is_embedding, optim.table_lr_factor, decay)
        for head in (chunk.head for chunk in chunks if chunk.post_process):
            head.cross_entropy = replace(head.cross_entropy, z_loss=optim.z_loss)
        self._moe, self._moe_layers = plan.model.moe, [layer.index for layer in plan.layers if layer.moe]
        self._routers = [module for chunk in chunks for module in chunk.modules() if isinstance(module, Router)]

    def step(
        self, samples: Sequence[Sample], lr: float, largest_norm: float = math.inf, frozen: Collection[str] = ()
    ) -> StepResult:
        """`samples` are this data-parallel rank's. Every rank gets the same result, so all skip a step or none."""
        self.optimizer.zero_grad()
        totals = run_schedule(
            self.optimizer.wrapped,
            samples,
            self.micro_batch,
            train=True,
            objective=self.objective,
            frozen_chunks=self.frozen_chunks,
        )
        is_frozen = partial(is_among, parts=frozen, model=self._model)
        squared_norm = self.optimizer.collect_gradients(is_frozen if frozen else None)
        on_device = self._summed_over_ranks(totals, squared_norm)
        on_host = on_device.cpu()  # the one wait for the device
        scalars, load_shape = len(totals) + 2, (len(self._moe_layers), self._moe.experts)
        count, *sums, imbalance, squared = on_host[:scalars].tolist()
        loss, *metrics = (value / max(count, 1) for value in sums)
        grad_norm = math.sqrt(squared)
        applied = math.isfinite(loss) and math.isfinite(grad_norm) and grad_norm <= largest_norm
        if applied:
            self.missed_steps.update(frozen_counters(frozen, self._model, self._streams))
            self.optimizer.step(lr, grad_norm)
            load = on_device[scalars:].view(load_shape)
            for router in self._routers:
                if self.objective.updates_expert_bias and not is_frozen(router.weight):
                    router.rebalance(load[self._moe_layers.index(router.plan.index)])
        has_balance_loss = self._moe_layers and self._moe.balance_loss
        balance = imbalance / max(count, 1) / len(self._moe_layers) if has_balance_loss else None
        named = dict(zip(self.objective.metrics, metrics, strict=True))
        return StepResult(loss, grad_norm, applied, balance, on_host[scalars:].view(load_shape), named)

    def _summed_over_ranks(self, totals: torch.Tensor, squared_norm: torch.Tensor) -> torch.Tensor:
        """`totals`, the imbalance, the squared gradient norm and the experts' load, in one collective."""
        imbalance = totals.new_zeros(1)
        load = totals.new_zeros(len(self._moe_layers), self._moe.experts)
        for router in self._routers:
            load[self._moe_layers.index(router.plan.index)] = router.load
            imbalance += router.imbalance
            router.load.zero_()
            router.imbalance.zero_()
        joined = torch.cat([totals, imbalance, squared_norm[None], load.flatten()])
        dist.all_reduce(joined)
        return joined
