"""Sends and receives between pipeline ranks that know the size of every message."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from torch import Tensor

Elements = Callable[[int, int], int]  # of a micro-batch, at one end of one of this rank's chunks; 0 at the model's ends

_for_gradients: list[Any] = []


@contextmanager
def gradient_groups(timeout: timedelta) -> Iterator[None]:
    """For all ranks at once, when Megatron has its groups. The caller destroys the new ones.

    NCCL runs a pair's messages in one order, so an interleaved rank's send would queue behind its early receive.
    """
    ranks = dist.get_world_size()
    pipelines = ranks // parallel_state.get_pipeline_model_parallel_world_size()  # it is the outermost dimension
    for first in range(pipelines) if parallel_state.get_virtual_pipeline_model_parallel_world_size() else ():
        group = dist.new_group(list(range(first, ranks, pipelines)), timeout=timeout)
        if dist.get_rank() % pipelines == first:
            _for_gradients.append(group)
    try:
        yield
    finally:
        _for_gradients.clear()


class PipelineLink(P2PCommunicator):
    """For one run of a schedule. Megatron's would ask a neighbour for each size, and wait for the whole device."""

    def __init__(self, config: Any, micro_batches: int, chunks: int, entering: Elements, leaving: Elements) -> None:
        group = parallel_state.get_pipeline_model_parallel_group()
        super().__init__(group, config)
        # Messages arrive in the order in which they are used. The backward passes take the chunks from the last.
        order = get_schedule_table(micro_batches, chunks, config.microbatch_group_size_per_vp_stage)
        self._activations = filter(None, (entering(batch, chunk) for batch, chunk in order))
        self._gradients = filter(None, (leaving(batch, chunks - 1 - chunk) for batch, chunk in order))
        self._sending: Any = None
        self._groups = [group, *_for_gradients]

    def finish_sending(self) -> None:
        if self._sending is not None:
            self._sending.wait()
            self._sending = None

    def _communicate_shapes(self, forward: Any, backward: Any, recv_prev: bool, recv_next: bool) -> Any:
        return [next(self._activations) if recv_prev else 0], [next(self._gradients) if recv_next else 0]

    def _communicate(self, *, tensor_send_next: Tensor | None, **options: Any) -> Any:
        """A schedule frees an output that it has sent: 0.16 while it is still on its way, and 0.21 after a wait.

        That wait would hold up the next pass. So an alias is sent, which keeps the memory until the next send.
        """
        is_backward = options["recv_next"] or options["tensor_send_prev"] is not None
        self.pp_group = self._groups[-1 if is_backward else 0]
        alias = None if tensor_send_next is None else tensor_send_next.detach()
        activations, gradients, handles = super()._communicate(tensor_send_next=alias, **options)
        if handles and "send_next" in handles:
            self.finish_sending()
            self._sending = handles.pop("send_next")
        return activations, gradients, handles
