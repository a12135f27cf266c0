"""One optimizer step."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse

import torch
import torch.distributed as dist

from hdtrain.config.schema import OptimConfig
from hdtrain.data.sample import Sample
from hdtrain.engine import world
from hdtrain.engine.optimizer import Optimizer
from hdtrain.model.freezing import is_among
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.pipeline import run_schedule
from hdtrain.model.router import Router


@dataclass(frozen=True)
class StepResult:
    loss: float  # next-token loss alone, per target
    grad_norm: float  # before clipping
    applied: bool
    balance_loss: float | None  # mean over MoE layers, before its coefficient; 1 is even
    expert_load: torch.Tensor  # [MoE layers, experts]: rows routed

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """This rank's chunks of the model, with their optimizer."""

    def __init__(self, chunks: Sequence[HiddenDecodingModel], optim: OptimConfig, micro_batch: int) -> None:
        self.chunks, self.micro_batch = chunks, micro_batch
        self.optimizer = Optimizer(chunks, optim)
        plan = chunks[0].plan
        self._model = plan.model
        if optim.table_lr_factor != 1 or optim.table_weight_decay is not None:
            decay = optim.weight_decay if optim.table_weight_decay is None else optim.table_weight_decay
            self.optimizer.set_apart(
                partial(is_among, parts=["tables"], model=plan.model), optim.table_lr_factor, decay
            )
        for head in (chunk.head for chunk in chunks if chunk.post_process):
            head.cross_entropy = replace(head.cross_entropy, z_loss=optim.z_loss)
        self._moe, self._moe_layers = plan.model.moe, [layer.index for layer in plan.layers if layer.moe]
        self._routers = [module for chunk in chunks for module in chunk.modules() if isinstance(module, Router)]

    def step(
        self, samples: Sequence[Sample], lr: float, largest_norm: float = math.inf, frozen: Collection[str] = ()
    ) -> StepResult:
        """`samples` are this data-parallel rank's. Every rank gets the same result, so all skip a step or none."""
        self.optimizer.zero_grad()
        totals = run_schedule(self.optimizer.wrapped, samples, self.micro_batch, train=True)
        is_frozen = partial(is_among, parts=frozen, model=self._model)
        grad_norm = self.optimizer.gradient_norm(is_frozen if frozen else None)
        loss, imbalance, load = self._statistics(totals)
        applied = math.isfinite(loss) and math.isfinite(grad_norm) and grad_norm <= largest_norm
        if applied:
            self.optimizer.step(lr, grad_norm)
            for router in filterfalse(lambda router: is_frozen(router.weight), self._routers):
                router.rebalance(load[self._moe_layers.index(router.plan.index)])
        balance = imbalance / len(self._moe_layers) if self._moe_layers and self._moe.balance_loss else None
        return StepResult(loss, grad_norm, applied, balance, load)

    def _statistics(self, totals: torch.Tensor) -> tuple[float, float, torch.Tensor]:
        """Loss, imbalance and expert load over all ranks, in one collective."""
        imbalance = totals.new_zeros(1)
        load = torch.zeros(len(self._moe_layers), self._moe.experts, dtype=totals.dtype, device=world.device())
        for router in self._routers:
            load[self._moe_layers.index(router.plan.index)] = router.load
            imbalance += router.imbalance
            router.load.zero_()
            router.imbalance.zero_()
        joined = torch.cat([totals, imbalance, load.flatten()])
        dist.all_reduce(joined)
        loss, targets, summed_imbalance = joined[:3].tolist()
        return loss / max(targets, 1), summed_imbalance / max(targets, 1), joined[3:].view(load.shape)
