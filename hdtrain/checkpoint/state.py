"""Between live training state and the unsharded tensors of a checkpoint.

Each rank saves and loads exactly the elements that it updates. Nothing is gathered, and nothing in the files
depends on the layout or on Megatron's version.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import hdtrain.distributed  # noqa: F401  (must precede Megatron)

# isort: split
import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.checkpoint.files import SavedSlice
from hdtrain.checkpoint.reader import EXP_AVG, MASTER, WEIGHTS, state_prefix
from hdtrain.distributed.placement import TensorSource, fill_tensor, first_key, placed_buffers, placement_of, slices_of
from hdtrain.model.moe.router import routers_of
from hdtrain.optim.optimizer import Optimizer

SourcesOf = Callable[[str], Mapping[str, TensorSource]]  # a tensor's key → a source for each of some key prefixes


def _buffers(chunks: Sequence[nn.Module]) -> list[Tensor]:
    return [buffer for chunk in chunks for buffer in placed_buffers(chunk)]


def _overloads(chunks: Sequence[nn.Module]) -> list[Tensor]:
    """They are stored as first moments, with a memory of one step, and so pass on whenever the optimizer's do."""
    return [router.overload for router in routers_of(chunks) if router.overload is not None]


def _frozen(chunks: Sequence[nn.Module]) -> list[Tensor]:
    return [parameter for chunk in chunks for parameter in chunk.parameters() if not parameter.requires_grad]


def _first_copies(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    dense_rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    for tensor in tensors:
        rank = dense_rank if getattr(tensor, "allreduce", True) else parallel_state.get_expert_data_parallel_rank()
        if rank == 0 and not placement_of(tensor).duplicate:
            yield tensor


def owned_slices(chunks: Sequence[nn.Module], optimizer: Optimizer) -> Iterator[SavedSlice]:
    """All that changes in training, and that this rank must save."""
    dtype: Any = chunks[0].config.params_dtype  # type: ignore[union-attr]
    for shard in optimizer.owned():
        placement = placement_of(shard.parameter)
        if placement.duplicate:
            continue
        sections = {} if dtype == torch.float32 else {MASTER: shard.master}
        sections |= {state_prefix(name): values for name, values in shard.state.items()}
        for prefix, flat in (sections | {WEIGHTS: shard.weight.to(dtype)}).items():
            yield from ((prefix, *each) for each in placement.slices(flat, shard.start))
    for prefix, tensors in ((WEIGHTS, _buffers(chunks)), (EXP_AVG, _overloads(chunks))):
        for tensor in _first_copies(tensors):
            yield from ((prefix, *each) for each in slices_of(tensor))


def frozen_slices(chunks: Sequence[nn.Module], carried: SourcesOf) -> Iterator[SavedSlice]:
    """The frozen weights that this rank must save, and what they need later but is not in memory."""
    for tensor in _first_copies(_frozen(chunks)):
        for part, values in slices_of(tensor):
            yield WEIGHTS, part, values
            for prefix, source in carried(part.key).items():
                yield prefix, part, source.read(part.key, part.box).float()


@torch.no_grad()
def restore(chunks: Sequence[nn.Module], optimizer: Optimizer, masters: TensorSource, state_of: SourcesOf) -> None:
    """Sets all weights from `masters`. Optimizer state that has no source stays zero."""
    for shard in optimizer.owned():
        sources = {MASTER: masters, **state_of(first_key(shard.parameter))}
        flats = {MASTER: shard.master} | {state_prefix(name): flat for name, flat in shard.state.items()}
        for prefix in flats.keys() & sources.keys():
            for part, view in placement_of(shard.parameter).slices(flats[prefix], shard.start):
                view.copy_(sources[prefix].read(part.key, part.box).float())
    for tensor in (*_buffers(chunks), *_frozen(chunks)):
        fill_tensor(tensor, masters)
    for tensor in _overloads(chunks):
        fill_tensor(tensor, state_of(first_key(tensor)).get(EXP_AVG))
    optimizer.publish_masters()
