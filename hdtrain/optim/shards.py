"""Megatron's DDP reduce-scatters gradients and all-gathers weights. In between, each rank updates its shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor, nn

from hdtrain.distributed.accumulation import accumulate_in_place
from hdtrain.distributed.placement import placement_of

BUCKET_ELEMENTS: int | None = None  # of one overlapped collective; None is Megatron's choice, 40 million or more


@dataclass(frozen=True)
class OwnedState:
    """A shard of a flattened parameter, from element `start` on, which this rank alone updates. All float32."""

    parameter: nn.Parameter
    start: int
    master: Tensor  # in `UpdateRule.step`, its `grad` is the reduced and clipped gradient
    state: dict[str, Tensor]  # by name, each like `master`
    weight: Tensor  # these elements in DDP's buffer, in the model's precision
    gradient: Tensor  # and those of the gradient

    def part(self, start: int, stop: int | None = None) -> "OwnedState":
        """Views of some of its elements."""
        own = slice(start, stop)
        state = {name: values[own] for name, values in self.state.items()}
        views = self.master[own], state, self.weight[own], self.gradient[own]
        return OwnedState(self.parameter, self.start + start, *views)

    def cut_at_row(self, row: int) -> Sequence["OwnedState"]:
        """Its parts before and from that row of the unsharded table or head. Either may be empty."""
        block = placement_of(self.parameter).blocks[0]
        at = max(0, (row - block.offset[0]) * block.shape[1] - self.start)
        return self.part(0, at), self.part(at)


def data_parallel(chunks: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """A parameter that needs no gradient gets no place in any buffer."""
    config: Any = chunks[0].config
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        check_for_nan_in_grad=False,
        overlap_grad_reduce=config.overlap_data_parallel,
        overlap_param_gather=config.overlap_data_parallel,
        bucket_size=BUCKET_ELEMENTS,
    )
    wrapped = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
    config.finalize_model_grads_func = finalize_model_grads
    if config.overlap_data_parallel:
        # Without these, every micro-batch would start a reduction.
        pauses = [chunk.no_sync for chunk in wrapped]
        config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
    if config.fused_accumulation:
        for chunk in chunks:
            accumulate_in_place(chunk)
    return wrapped


def unwrap(chunk: DistributedDataParallel) -> None:
    """Frees DDP's gradients and removes its hooks, so that the model can be wrapped anew."""
    if chunk.use_forward_hook:
        chunk.disable_forward_pre_hook(param_sync=False)  # the weights may be freed already
    for parameter in chunk.params_with_grad:
        del parameter.main_grad
    # Its gradient hooks keep `chunk` alive through C++, where the collector does not look. So it is emptied instead.
    vars(chunk).clear()


def owned_ranges(chunk: DistributedDataParallel) -> Iterator[tuple[nn.Parameter, slice]]:
    """Each rank of a buffer's group has an equal part of every bucket, wherever that cuts a parameter."""
    for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers):
        group = buffer.data_parallel_group
        for parameter, (first, last, index) in buffer.param_index_map.items():
            bucket = buffer.buckets[index]
            share = bucket.grad_data.numel() // group.size()
            own = bucket.offset + group.rank() * share
            start, stop = max(first, own), min(last, own + share)
            if start < stop:
                yield parameter, slice(start - first, stop - first)
