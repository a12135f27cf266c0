"""Megatron's DDP and distributed AdamW, with the shards that each rank owns laid open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor, nn

from hdtrain.config.schema import OptimConfig
from hdtrain.engine import cpu, world
from hdtrain.engine.accumulation import accumulate_in_place
from hdtrain.errors import require

Label = TypeVar("Label")

BUCKET_ELEMENTS: int | None = None  # of one overlapped collective; None is Megatron's choice, 40 million or more

ADAM_STATE = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OwnedState:
    """A shard of a flattened parameter, from element `start` on, which this rank alone updates. All float32."""

    parameter: nn.Parameter
    start: int
    master: Tensor  # its `grad` is the reduced and clipped gradient, or None while it is frozen
    state: dict[str, Tensor]  # by name, each like `master`


class UpdateRule:
    """Updates some parameters in AdamW's place. Its state is sharded, saved and resharded like AdamW's."""

    state_names: Sequence[str] = ()  # each starts at zero

    def __init__(self, optim: OptimConfig) -> None:
        self.optim = optim

    def takes(self, parameter: Tensor) -> bool:
        """By default all matrices, embedding tables included. The rule applies their weight decay itself."""
        return parameter.dim() > 1

    def prepare(self, shards: Sequence[OwnedState]) -> None:
        """Every rank calls this once, with the shards that `step` will get."""

    def step(self, shards: Sequence[OwnedState], lr: float) -> None:
        """Changes each shard's `master` in place. Every rank calls this, even one without shards."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, shards, lr).")


def _is_a_copy(parameter: Tensor) -> bool:
    """Of what another tensor- or pipeline-parallel rank holds."""
    return not (param_is_not_shared(parameter) and param_is_not_tensor_parallel_duplicate(parameter))


class Optimizer:
    """Build it after the weights are set: it takes its float32 master copies from them.

    With overlap, the model's weights lag behind a step until each module next runs. The master copies never lag.
    """

    def __init__(self, chunks: Sequence[nn.Module], optim: OptimConfig, rule: UpdateRule | None = None) -> None:
        config: Any = chunks[0].config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            check_for_nan_in_grad=False,
            overlap_grad_reduce=config.overlap_data_parallel,
            overlap_param_gather=config.overlap_data_parallel,
            bucket_size=BUCKET_ELEMENTS,
        )
        self.wrapped = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
        config.finalize_model_grads_func = finalize_model_grads
        if config.overlap_data_parallel:
            # Without these, every micro-batch would start a reduction.
            pauses = [chunk.no_sync for chunk in self.wrapped]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        if config.fused_accumulation:
            for chunk in chunks:
                accumulate_in_place(chunk)
        self._clip = optim.clip
        settings = OptimizerConfig(
            lr=0.0,
            weight_decay=optim.weight_decay,
            adam_beta1=optim.beta1,
            adam_beta2=optim.beta2,
            adam_eps=optim.eps,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )
        with cpu.cuda_type_names():
            self._megatron = get_megatron_optimizer(settings, self.wrapped, use_gloo_process_groups=False)
        # One for the dense weights, and one for experts that have a data-parallel group of their own.
        self._parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        self._rule, self._owned = rule, list(self._find_owned())
        self._ruled = [shard for shard in self._owned if rule and rule.takes(shard.parameter)]
        self._allocate_state()
        for group in self._megatron.param_groups:
            group["weight_decay"] = optim.weight_decay * group["wd_mult"]  # none on norms and biases
            group["lr_factor"] = 1.0
        self._in_the_norm = [state.master for state in self._owned if not _is_a_copy(state.parameter)]
        self.missed_steps: Callable[[Tensor], int] = lambda parameter: 0  # of `steps_taken`, while it was frozen
        self.set_steps_taken(0)

    def _allocate_state(self) -> None:
        ruled = {id(shard.master) for shard in self._ruled}
        adam_states: dict[int, dict[str, Tensor]] = {}
        for part in self._parts:
            # Megatron still hands the rule's shards their gradients, and gathers their weights.
            for group in part.optimizer.param_groups:
                group["params"] = [master for master in group["params"] if id(master) not in ruled]
            part.init_state_fn(part.optimizer)
            adam_states |= {id(master): state for master, state in part.optimizer.state.items()}
        for shard in self._owned:
            if self._rule and id(shard.master) in ruled:
                shard.state.update({name: torch.zeros_like(shard.master) for name in self._rule.state_names})
            else:
                shard.state.update({name: adam_states[id(shard.master)][name] for name in ADAM_STATE})
        if self._rule:
            self._rule.prepare(self._ruled)

    def add_parameter_group(self, is_wanted: Callable[[Tensor], bool], lr_factor: float, weight_decay: float) -> None:
        """Gives some of AdamW's parameters a learning rate and a weight decay of their own."""
        require(
            not any(is_wanted(shard.parameter) for shard in self._ruled),
            "optim.table_lr_factor and optim.table_weight_decay act on AdamW, but optim.name takes the embeddings.",
        )
        for group, wanted in self._regrouped(is_wanted):
            if wanted:
                group.update(lr_factor=lr_factor, weight_decay=weight_decay)

    def _regrouped(self, label_of: Callable[[Tensor], Label]) -> Iterator[tuple[dict[str, Any], Label]]:
        """Splits the parameter groups until each has one label."""
        labels = {id(state.master): label_of(state.parameter) for state in self._owned}
        for part in self._parts:
            for group in list(part.optimizer.param_groups):
                by_label: dict[Label, list[Tensor]] = {}
                for master in group["params"]:
                    by_label.setdefault(labels[id(master)], []).append(master)
                groups = [group, *(dict(group) for _ in range(len(by_label) - 1))]
                part.optimizer.param_groups += groups[1:]  # add_param_group refuses views of a buffer
                for own, (label, masters) in zip(groups, by_label.items(), strict=False):
                    own["params"] = masters
                    yield own, label

    @property
    def name(self) -> str:
        """Megatron takes Transformer Engine's FusedAdam, else apex's, else torch's AdamW."""
        adam = type(self._parts[0].optimizer)
        return f"{adam.__name__} of {adam.__module__.partition('.')[0]}"

    def set_steps_taken(self, steps: int) -> None:
        """Sets the counts behind Adam's bias correction, which torch keeps by parameter and FusedAdam by group."""
        self.steps_taken = steps
        states = {id(master): state for part in self._parts for master, state in part.optimizer.state.items()}
        for group, missed in self._regrouped(self.missed_steps):
            if isinstance(self._parts[0].optimizer, torch.optim.AdamW):
                group["fused"] = True
                for master in group["params"]:
                    states[id(master)]["step"] = master.new_full((), steps - missed)
            else:
                group["step"] = steps - missed

    def owned(self) -> Iterator[OwnedState]:
        return iter(self._owned)

    def _find_owned(self) -> Iterator[OwnedState]:
        """Not by Megatron's index of the parameters, which is wrong where a group has both precisions."""
        for part in self._parts:
            parameters = chain(*part.model_float16_groups, *part.model_fp32_groups)
            masters = chain(*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups)
            for parameter, master in zip(parameters, masters, strict=True):
                yield OwnedState(parameter, part._get_model_param_range_map(parameter)["param"].start, master, {})

    @torch.no_grad()
    def publish_masters(self) -> None:
        """Sets the model's weights, on all data-parallel ranks, from the master copies."""
        for part in self._parts:
            part._copy_main_params_to_model_params()
        for chunk in self.wrapped:
            chunk.start_param_sync(force_sync=True)

    def zero_grad(self) -> None:
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        self._megatron.zero_grad()

    def collect_gradients(self, is_frozen: Callable[[Tensor], bool] | None = None) -> Tensor:
        """Hands the reduced gradients to the master copies. Frozen weights get none, so a step leaves them alone.

        Returns this rank's share of the squared gradient norm, on the device: Megatron's own norm waits for it.
        """
        self._megatron.prepare_grads()
        for state in self._owned:
            if is_frozen and is_frozen(state.parameter):
                state.master.grad = None
        grads = [master.grad for master in self._in_the_norm if master.grad is not None]
        if not grads:
            return torch.zeros((), dtype=torch.float64, device=world.device())
        return torch.stack(torch._foreach_norm(grads)).double().square().sum()

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: float) -> None:
        if 0 < self._clip < gradient_norm:
            grads = [state.master.grad for state in self._owned if state.master.grad is not None]
            if grads:
                torch._foreach_mul_(grads, self._clip / (gradient_norm + 1e-6))
        for group in self._megatron.param_groups:
            group["lr"] = lr * group["lr_factor"]
        if self._rule:
            self._rule.step(self._ruled, lr)
        self._megatron.step_with_ready_grads()
        self.steps_taken += 1
        if any(state.master.grad is None for state in self._owned):
            self.set_steps_taken(self.steps_taken)  # FusedAdam counts a step for frozen weights too
