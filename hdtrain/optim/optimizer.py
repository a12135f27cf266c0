"""The distributed optimizer: AdamW, or another rule, on the shards that each rank owns."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hdtrain.config.schema import OptimConfig
from hdtrain.distributed import world
from hdtrain.distributed.placement import first_key
from hdtrain.errors import require
from hdtrain.optim import offload
from hdtrain.optim.shards import OwnedState, data_parallel, owned_ranges, unwrap
from hdtrain.spec.tensors import has_token_rows
from hdtrain.spec.trainable import NEW_ROWS, Trainable

ADAM_STATE = ("exp_avg", "exp_avg_sq")


class UpdateRule:
    """Updates some parameters in AdamW's place. Its state is sharded, saved and resharded like AdamW's."""

    state_names: Sequence[str] = ()  # each starts at zero

    def __init__(self, optim: OptimConfig) -> None:
        self.optim = optim

    def takes(self, parameter: Tensor) -> bool:
        """By default all matrices, embedding tables included. The rule applies their weight decay itself."""
        return parameter.dim() > 1

    def prepare(self, shards: Sequence[OwnedState]) -> None:
        """Every rank calls this with the shards that `step` will get: at the start, and when frozen parts thaw."""

    def step(self, shards: Sequence[OwnedState], lr: float) -> None:
        """Changes each shard's `master` in place. Every rank calls this, even one without shards."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, shards, lr).")


class StepCounts(NamedTuple):
    """Adam's bias correction leaves out the steps that a weight was frozen for."""

    taken: int = 0
    missed: Mapping[str, int] = {}  # by `Trainable.counter_of`


NO_STEPS = StepCounts()


class AdamGroup(NamedTuple):
    lr_factor: float
    weight_decay: float
    missed_steps: int


class Optimizer:
    """Of the parameters that are `trainable`. Its float32 master copies start from the model's weights.

    With overlap, the model's weights lag behind a step until each module next runs. The master copies never lag.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        optim: OptimConfig,
        trainable: Trainable,
        rule: UpdateRule | None = None,
        steps: StepCounts = NO_STEPS,
    ) -> None:
        self._optim, self._rule, self._trainable, self.steps = optim, rule, trainable, steps
        for chunk in chunks:
            for parameter in chunk.parameters():
                parameter.requires_grad_(trainable.trains(first_key(parameter)))
        self.wrapped = data_parallel(chunks)
        self._owned = [self._shard(*each) for chunk in self.wrapped for each in owned_ranges(chunk)]
        self._moving = [shard for shard in map(self._without_held_rows, self._owned) if len(shard.master)]
        self._ruled = [shard for shard in self._moving if self._is_ruled(shard.parameter)]
        self._in_the_norm = [each.gradient for each in self._moving if not getattr(each.parameter, "is_a_copy", False)]
        self._groups = self._adam_groups()
        if rule:
            rule.prepare(self._ruled)

    def _is_ruled(self, parameter: Tensor) -> bool:
        return self._rule is not None and self._rule.takes(parameter)

    def _shard(self, parameter: nn.Parameter, own: slice) -> OwnedState:
        names = self._rule.state_names if self._rule and self._is_ruled(parameter) else ADAM_STATE
        weight, gradient = parameter.detach().view(-1)[own], parameter.main_grad.view(-1)[own]  # type: ignore[attr-defined]
        if self._optim.offload:
            master, *state = offload.host_zeros(1 + len(names), len(weight))
        else:
            master, state = weight.float(), [torch.zeros_like(gradient) for _ in names]
        shard = OwnedState(parameter, own.start, master, dict(zip(names, state, strict=True)), weight, gradient)
        for piece in offload.pieces([shard]) if self._optim.offload else ():
            piece.master.copy_(piece.weight.float())
        return shard

    def _without_held_rows(self, shard: OwnedState) -> OwnedState:
        rows = self._trainable.held_rows(first_key(shard.parameter))
        return shard.cut_at_row(rows)[1] if rows else shard

    def _by_counter(self, shard: OwnedState) -> dict[str, OwnedState]:
        """New rows have trained for other steps than the rest of their tensor."""
        key, first_new = first_key(shard.parameter), self._trainable.first_new_token
        parts = shard.cut_at_row(first_new) if first_new and has_token_rows(key) else [shard]
        counters = self._trainable.counter_of(key), NEW_ROWS
        return {counter: part for counter, part in zip(counters, parts, strict=False) if len(part.master)}

    def _adam_groups(self) -> dict[AdamGroup, list[OwnedState]]:
        optim, groups = self._optim, defaultdict(list)
        table_decay = optim.weight_decay if optim.table_weight_decay is None else optim.table_weight_decay
        for shard in self._moving:
            key = first_key(shard.parameter)
            is_table = key.startswith("embedding.")
            lr_factor, decay = (optim.table_lr_factor, table_decay) if is_table else (1.0, optim.weight_decay)
            if self._is_ruled(shard.parameter):
                require(
                    (lr_factor, decay) == (1, optim.weight_decay),
                    "optim.table_lr_factor and optim.table_weight_decay act on AdamW, but optim.name takes the "
                    "embeddings.",
                )
            else:
                for counter, part in self._by_counter(shard).items():
                    missed = self.steps.missed.get(counter, 0)
                    groups[AdamGroup(lr_factor, decay if shard.parameter.dim() > 1 else 0.0, missed)].append(part)
        return groups

    def owned(self) -> Iterator[OwnedState]:
        return iter(self._owned)

    def release(self) -> None:
        """Leaves the model free for another optimizer."""
        for chunk in self.wrapped:
            unwrap(chunk)
        vars(self).clear()

    @torch.no_grad()
    def publish_masters(self) -> None:
        """Sets the model's weights, on all data-parallel ranks, from the master copies."""
        self._set_weights(self._owned)
        for chunk in self.wrapped:
            chunk.start_param_sync(force_sync=True)

    def zero_grad(self) -> None:
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()

    def squared_gradient_norm(self) -> Tensor:
        """This rank's share, on the device."""
        if not self._in_the_norm:
            return torch.zeros((), dtype=torch.float64, device=world.device())
        return torch.stack(torch._foreach_norm(self._in_the_norm)).double().square().sum()

    @torch.no_grad()
    @torch.profiler.record_function("Optimizer.step#AdamW.step")  # as torch's own optimizers show in a trace
    def step(self, lr: float, gradient_norm: float) -> None:
        if self._owned and 0 < self._optim.clip < gradient_norm:
            torch._foreach_mul_([shard.gradient for shard in self._owned], self._optim.clip / (gradient_norm + 1e-6))
        if self._rule:
            self._apply_rule(self._rule, lr)
        for group, shards in self._groups.items():
            if self._optim.offload:
                offload.update_on_device(shards, partial(self._apply_adamw, group, lr))
            else:
                self._apply_adamw(group, lr, *shards)
        for chunk in self.wrapped:
            if not chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync()
        missed = Counter(self.steps.missed) + Counter(self._trainable.idle_counters)
        self.steps = StepCounts(self.steps.taken + 1, missed)

    def _apply_rule(self, rule: UpdateRule, lr: float) -> None:
        """A rule gets all its shards at once, so offloaded ones stay on the host, and their gradients go there."""
        for shard in self._ruled:
            shard.master.grad = shard.gradient.to(shard.master.device)
        rule.step(self._ruled, lr)
        for shard in self._ruled:
            shard.master.grad = None
        self._set_weights(self._ruled)

    def _apply_adamw(self, group: AdamGroup, lr: float, *shards: OwnedState) -> None:
        steps = shards[0].gradient.new_full([len(shards)], self.steps.taken - group.missed_steps)
        adamw(
            params=[shard.master for shard in shards],
            grads=[shard.gradient for shard in shards],
            exp_avgs=[shard.state["exp_avg"] for shard in shards],
            exp_avg_sqs=[shard.state["exp_avg_sq"] for shard in shards],
            max_exp_avg_sqs=[],
            state_steps=list(steps.unbind()),
            fused=True,
            amsgrad=False,
            beta1=self._optim.beta1,
            beta2=self._optim.beta2,
            lr=lr * group.lr_factor,
            weight_decay=group.weight_decay,
            eps=self._optim.eps,
            maximize=False,
        )
        self._set_weights(shards)

    def _set_weights(self, shards: Sequence[OwnedState]) -> None:
        for shard in offload.pieces(shards) if self._optim.offload else shards:
            if shard.master is not shard.weight:
                shard.weight.copy_(shard.master.to(shard.weight.device))
