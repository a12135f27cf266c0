"""Between live training state and the unsharded tensors of a checkpoint.

Each rank saves and loads exactly the elements that it updates. Nothing is gathered, and nothing in the files
depends on the layout, on Megatron's version or on which Adam is installed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.checkpoint.reader import MASTER, WEIGHTS, Checkpoint, state_prefix
from hdtrain.engine.optimizer import Optimizer
from hdtrain.method.growth import source_key
from hdtrain.model.placement import TensorSlice, TensorSource, placed_buffers, placement_of, slices_of
from hdtrain.model.sources import Replicated


def _unowned(chunks: Sequence[nn.Module]) -> Iterator[Tensor]:
    """What no optimizer has: buffers, and weights that take no gradient."""
    for chunk in chunks:
        yield from placed_buffers(chunk)
        yield from (parameter for parameter in chunk.parameters() if not parameter.requires_grad)


def _is_first_replica(tensor: Tensor) -> bool:
    if getattr(tensor, "allreduce", True):
        return parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0
    return parallel_state.get_expert_data_parallel_rank() == 0


def owned_slices(chunks: Sequence[nn.Module], optimizer: Optimizer) -> Iterator[tuple[str, TensorSlice, Tensor]]:
    """Key prefix, slice and values of all that this rank must save."""
    dtype: Any = chunks[0].config.params_dtype  # type: ignore[union-attr]
    for shard in optimizer.owned():
        placement, master = placement_of(shard.parameter), shard.master.detach()
        if placement.duplicate:
            continue
        sections = {} if dtype == torch.float32 else {MASTER: master}
        sections |= {state_prefix(name): values for name, values in shard.state.items()}
        for prefix, flat in (sections | {WEIGHTS: master.to(dtype)}).items():
            yield from ((prefix, *each) for each in placement.slices(flat, shard.start))
    for tensor in _unowned(chunks):
        if _is_first_replica(tensor) and not placement_of(tensor).duplicate:
            yield from ((WEIGHTS, *each) for each in slices_of(tensor))


@torch.no_grad()
def set_masters(optimizer: Optimizer, source: TensorSource, is_wanted: Callable[[str], bool]) -> None:
    """The optimizer copied them from the model's weights, which may have been rounded."""
    for state in optimizer.owned():
        for tensor_slice, view in placement_of(state.parameter).slices(state.master.detach(), state.start):
            if is_wanted(tensor_slice.key):
                view.copy_(source.read(tensor_slice.key, tensor_slice.box))


@torch.no_grad()
def restore(
    chunks: Sequence[nn.Module],
    optimizer: Optimizer,
    checkpoint: Checkpoint,
    masters: TensorSource,
    *,
    with_state: bool = True,
) -> None:
    """Loads the weights from `masters`, and the optimizer's state from `checkpoint`.

    A new embedding table takes its source's state. A weight that no optimizer owned there starts with none.
    """
    streams = checkpoint.manifest.config.stage.streams
    set_masters(optimizer, masters, lambda key: True)
    for shard in optimizer.owned() if with_state else ():
        placement = placement_of(shard.parameter)
        for name, flat in shard.state.items():
            if checkpoint.has(state_prefix(name) + source_key(placement.blocks[0].key, streams)):
                source = Replicated(checkpoint.section(state_prefix(name)), streams)
                for tensor_slice, view in placement.slices(flat, shard.start):
                    view.copy_(source.read(tensor_slice.key, tensor_slice.box))
    for tensor in _unowned(chunks):
        for tensor_slice, view in slices_of(tensor):
            view.copy_(masters.read(tensor_slice.key, tensor_slice.box))
    optimizer.set_steps_taken(checkpoint.manifest.progress.optimizer_steps if with_state else 0)
    optimizer.publish_masters()
