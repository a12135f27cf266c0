"""Megatron's DDP and distributed AdamW, with the state that each rank owns laid open."""

import warnings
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
from hdtrain.engine import world
from hdtrain.engine.accumulation import accumulate_in_place

Label = TypeVar("Label")

BUCKET_ELEMENTS: int | None = None  # of one overlapped collective; None is Megatron's choice, 40 million or more

# In float32 a master copy is a view of its weight, and torch warns whenever a frozen one is found without a gradient.
warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf")


@dataclass(frozen=True)
class OwnedState:
    """The elements from `start` on of a flattened parameter, which this rank alone updates. All float32."""

    parameter: nn.Parameter
    start: int
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _is_a_copy(parameter: Tensor) -> bool:
    """Of what another tensor- or pipeline-parallel rank holds."""
    return not (param_is_not_shared(parameter) and param_is_not_tensor_parallel_duplicate(parameter))


class Optimizer:
    """Build it after the weights are set: it takes its float32 master copies from them.

    With overlap, the model's weights lag behind a step until each module next runs. The master copies never lag.
    """

    def __init__(self, chunks: Sequence[nn.Module], optim: OptimConfig) -> None:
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
        self._megatron = get_megatron_optimizer(
            OptimizerConfig(
                lr=0.0,
                weight_decay=optim.weight_decay,
                adam_beta1=optim.beta1,
                adam_beta2=optim.beta2,
                adam_eps=optim.eps,
                bf16=config.bf16,
                params_dtype=config.params_dtype,
                use_distributed_optimizer=True,
            ),
            self.wrapped,
            use_gloo_process_groups=False,
        )
        # One for the dense weights, and one for experts that have a data-parallel group of their own.
        self._parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            part.init_state_fn(part.optimizer)
        for group in self._megatron.param_groups:
            group["weight_decay"] = optim.weight_decay * group["wd_mult"]  # none on norms and biases
            group["lr_factor"] = 1.0
        self._owned = list(self._find_owned())
        self._in_the_norm = [state.master for state in self._owned if not _is_a_copy(state.parameter)]
        self.missed_steps: Callable[[Tensor], int] = lambda parameter: 0  # of `steps_taken`, while it was frozen
        self.set_steps_taken(0)

    def set_apart(self, is_wanted: Callable[[Tensor], bool], lr_factor: float, weight_decay: float) -> None:
        """Gives some parameters a rate and a decay of their own."""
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
                state, start = part.optimizer.state[master], part._get_model_param_range_map(parameter)["param"].start
                yield OwnedState(parameter, start, master, state["exp_avg"], state["exp_avg_sq"])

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
        self._megatron.step_with_ready_grads()
        self.steps_taken += 1
        if any(state.master.grad is None for state in self._owned):
            self.set_steps_taken(self.steps_taken)  # FusedAdam counts a step for frozen weights too
