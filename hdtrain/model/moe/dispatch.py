"""Takes each row to the experts that it chose, on this rank or another, and brings back the sum of their outputs.

Megatron's dispatchers read the routing back to the host several times a layer. This one does so only under expert
parallelism, once, for the sizes of its messages.
"""

from collections.abc import Callable
from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

from hdkernels.grouped import Groups
from hdtrain.config.model import ModelConfig
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.model.moe.exchange import Exchange, RunExperts
from hdtrain.model.moe.slots import Slots, Sorting
from hdtrain.model.recompute import recomputable
from hdtrain.partition.dispatch import chunk_count
from hdtrain.spec.recompute import Recompute


class Dispatcher:
    def __init__(self, model: ModelConfig, execution: Execution) -> None:
        group, experts = parallel_state.get_expert_model_parallel_group(), model.moe.experts
        self._model, self._execution = model, execution
        self._tp_group = parallel_state.get_expert_tensor_parallel_group()
        self._every_expert = torch.arange(experts, dtype=torch.int32, device=world.device())
        self._exchange = Exchange(group, experts, execution.fuse) if group.size() > 1 else None
        share = experts // group.size()
        self.local_experts = range(group.rank() * share, (group.rank() + 1) * share)

    def start(self, rows: Tensor, weights: Tensor, choices: Tensor, run_experts: RunExperts) -> Callable[[], Tensor]:
        """Call the result for the sums: what the caller computes before that hides the first messages.

        `rows` and the sums are [rows, hidden]. The router's `weights` and `choices` are [rows, top_k].
        """
        if self._tp_group.size() > 1:
            # Each rank holds a slice of every expert. Gathered before they are copied, rows travel only once.
            gather = partial(gather_from_sequence_parallel_region, group=self._tp_group)
            rows, weights, choices = recomputable(Recompute.DISPATCH, gather, rows), gather(weights), gather(choices)
        if self._exchange is None:
            sums = self._scattered(self._on_this_rank(rows, weights, choices, run_experts))
            return lambda: sums
        chunks = chunk_count(len(rows), self._model, self._execution.parallel.ep, self._execution.fp8)
        finish = self._exchange.start(rows, weights, choices, max(chunks, self._execution.least_chunks), run_experts)
        return lambda: self._scattered(finish())

    def _scattered(self, sums: Tensor) -> Tensor:
        group = self._tp_group
        return reduce_scatter_to_sequence_parallel_region(sums, group=group) if group.size() > 1 else sums

    def _on_this_rank(self, rows: Tensor, weights: Tensor, choices: Tensor, run_experts: RunExperts) -> Tensor:
        sorting = Sorting(choices.int(), self._every_expert)
        count = len(sorting.order)
        slots = Slots(sorting.row_of_slot(count).clamp_(max=len(rows) - 1), sorting.slots_of_row, self._execution.fuse)
        weights = sorting.weights_of_slots(weights, count)
        copies = recomputable(Recompute.DISPATCH, slots.fill, rows)
        return slots.sum_by_row(run_experts(copies, weights, Groups(sorting.ends)))
