"""This rank's chunks of the model, run by Megatron's schedules."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from hdtrain.data.sample import Sample
from hdtrain.engine import world
from hdtrain.engine.settings import Execution
from hdtrain.method.plan import Plan
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.model.builder import Builder
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.placement import TensorSource, fill
from hdtrain.model.te_builder import TEBuilder
from hdtrain.planner.pipeline import split_layers


def build_chunks(
    plan: Plan, execution: Execution, seq_len: int, weights: TensorSource | None
) -> list[HiddenDecodingModel]:
    """Call inside `world.layout`. Without `weights` they are zero, for an optimizer's state to replace."""
    builder, parallel = (
        (TEBuilder if execution.uses_transformer_engine else Builder)(plan, execution),
        execution.parallel,
    )
    spans = split_layers(plan, parallel, seq_len)[parallel_state.get_pipeline_model_parallel_rank() :: parallel.pp]
    chunks = [HiddenDecodingModel(builder, span, at if parallel.vpp > 1 else None) for at, span in enumerate(spans)]
    for chunk in chunks:
        fill(chunk, weights)
    return chunks


def run_schedule(
    chunks: Sequence[nn.Module],
    samples: Sequence[Sample],
    micro_batch: int,
    *,
    train: bool,
    losses_by_sequence: list[Tensor] | None = None,
) -> Tensor:
    """Runs this data-parallel rank's samples. In training, gradients end as the mean over all ranks' targets.

    Returns this rank's part of [summed loss, targets], in float64: the sum over all ranks is the whole. The last
    pipeline rank also appends to `losses_by_sequence`, for each micro-batch.
    """
    kind = Batch if parallel_state.get_context_parallel_world_size() == 1 else ContextBatch
    batches = [kind(samples[first : first + micro_batch]) for first in range(0, len(samples), micro_batch)]
    totals = torch.zeros(2, dtype=torch.float64, device=world.device())

    def forward_step(batches: Iterator[Batch], chunk: nn.Module) -> tuple[Any, Any]:
        batch = next(batches)

        def loss(output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, None]:
            targets = batch.supervised.sum(dtype=torch.int32)
            totals.add_(torch.stack([-output[1].sum(dtype=torch.float64), targets]))
            if losses_by_sequence is not None:
                losses_by_sequence.append(-output[1].view(batch.sequences, -1).sum(1, dtype=torch.float64))
            return output[0], targets, None

        output = chunk(batch)
        batch.rotations.clear()  # else every micro-batch's tables would last the whole step
        return output, loss

    for chunk in chunks:
        chunk.train(train)
    with torch.set_grad_enabled(train):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches) for _ in chunks],
            model=list(chunks),
            num_microbatches=len(batches),
            seq_length=len(samples[0].tokens),
            micro_batch_size=micro_batch,
            forward_only=not train,
        )
    return totals * (parallel_state.get_tensor_model_parallel_rank() == 0)
