"""Between live training state and the whole tensors of a checkpoint.

Each rank saves and loads exactly the elements that it updates. Nothing is gathered, and nothing in the files
depends on the layout, on Megatron's version or on which Adam is installed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.checkpoint.reader import EXP_AVG, EXP_AVG_SQ, MASTER, WEIGHTS, Checkpoint
from hdtrain.engine.optimizer import Optimizer, OwnedState
from hdtrain.model.placement import Block, TensorSource, pieces_of, placed_buffers, placement_of
from hdtrain.model.sources import Replicated


def _sections(state: OwnedState) -> dict[str, Tensor]:
    return {MASTER: state.master.detach(), EXP_AVG: state.exp_avg, EXP_AVG_SQ: state.exp_avg_sq}


def owned_pieces(chunks: Sequence[nn.Module], optimizer: Optimizer) -> Iterator[tuple[str, Block, Tensor]]:
    """Key prefix, block and values of all that this rank must save."""
    dtype: Any = chunks[0].config.params_dtype  # type: ignore[union-attr]
    for state in optimizer.owned():
        placement, sections = placement_of(state.parameter), _sections(state)
        if placement.duplicate:
            continue
        master = sections.pop(MASTER) if dtype == torch.float32 else sections[MASTER]
        sections[WEIGHTS] = master.to(dtype)
        for prefix, flat in sections.items():
            yield from ((prefix, *piece) for piece in placement.pieces(flat, state.start))
    if parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0:
        for buffer in (buffer for chunk in chunks for buffer in placed_buffers(chunk)):
            if not placement_of(buffer).duplicate:
                yield from ((WEIGHTS, *piece) for piece in pieces_of(buffer))


@torch.no_grad()
def set_masters(optimizer: Optimizer, source: TensorSource, is_wanted: Callable[[str], bool]) -> None:
    """The optimizer copied them from the model's weights, which may have been rounded."""
    for state in optimizer.owned():
        for block, view in placement_of(state.parameter).pieces(state.master.detach(), state.start):
            if is_wanted(block.key):
                view.copy_(source.read(block.key, block.box))


@torch.no_grad()
def restore(chunks: Sequence[nn.Module], optimizer: Optimizer, checkpoint: Checkpoint, masters: TensorSource) -> None:
    """Loads the weights from `masters`, and all else from `checkpoint`. New tables take their source's moments."""
    streams = checkpoint.manifest.config.stage.streams
    for state in optimizer.owned():
        for prefix, flat in _sections(state).items():
            source = masters if prefix == MASTER else Replicated(checkpoint.section(prefix), streams)
            for block, view in placement_of(state.parameter).pieces(flat, state.start):
                view.copy_(source.read(block.key, block.box))
    for buffer in (buffer for chunk in chunks for buffer in placed_buffers(chunk)):
        for block, view in pieces_of(buffer):
            view.copy_(checkpoint.section(WEIGHTS).read(block.key, block.box))
    optimizer.set_steps_taken(checkpoint.manifest.progress.optimizer_steps)
    optimizer.publish_masters()
