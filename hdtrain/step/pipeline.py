"""This rank's chunks of the model, run by Megatron's schedules."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from hdtrain import work_queues
from hdtrain.config.lora import NO_LORA, LoRAConfig
from hdtrain.data.sample import Sample
from hdtrain.distributed import world
from hdtrain.distributed.placement import TensorSource, fill
from hdtrain.distributed.point_to_point import PipelineLink
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import Plan
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.model.builder import Builder
from hdtrain.model.loss import Logits
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.te_builder import TEBuilder
from hdtrain.objectives.base import NEXT_TOKEN, Objective
from hdtrain.partition.pipeline import split_layers
from hdtrain.step.timers import InPhase, Phase


def build_chunks(
    plan: Plan, execution: Execution, seq_len: int, weights: TensorSource | None, lora: LoRAConfig = NO_LORA
) -> list[HiddenDecodingModel]:
    """Call inside `world.layout`. Without `weights` they are zero, for an optimizer's state to replace."""
    builder = (TEBuilder if execution.uses_transformer_engine else Builder)(plan, execution, lora)
    parallel = execution.parallel
    if parallel.tp > 1 and execution.uses_transformer_engine:  # Megatron's own linears warn by themselves
        work_queues.warn_if_unset()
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
    objective: Objective = NEXT_TOKEN,
    reference_chunks: Sequence[nn.Module] = (),
    losses_by_sequence: list[Tensor] | None = None,
    phase: InPhase = nullcontext,
) -> Tensor:
    """Runs this data-parallel rank's samples. In training, gradients end divided by the count over all ranks.

    Returns this rank's part of [count, summed loss, *summed metrics], in float64: add them over all ranks. The last
    pipeline rank also appends each micro-batch's next-token losses to `losses_by_sequence`.
    """
    kind = Batch if parallel_state.get_context_parallel_world_size() == 1 else ContextBatch
    with phase(Phase.FORWARD):
        batches = [kind(samples[at : at + micro_batch], objective.count) for at in range(0, len(samples), micro_batch)]
    totals = torch.zeros(2 + len(objective.metrics), dtype=torch.float64, device=world.device())
    is_pipelined = parallel_state.get_pipeline_model_parallel_world_size() > 1

    def keep(batch: Batch, logits: Logits) -> tuple[Tensor, Tensor, None]:
        batch.of_reference = objective.keep(logits, batch)
        return totals.new_zeros(()), totals.new_zeros((), dtype=torch.int32), None

    def loss(batch: Batch, logits: Logits) -> tuple[Tensor, Tensor, None]:
        result, batch.of_reference = objective.at_head(logits, batch), None
        count = totals.new_full((), sum(batch.counts) * batch.is_first_shard, dtype=torch.int32)
        totals.add_(torch.cat([count[None], result.sums]))
        if losses_by_sequence is not None:
            losses_by_sequence.append(-result.logprobs.view(batch.sequences, -1).sum(1, dtype=torch.float64))
        return result.loss, count, None

    def run(chunk: nn.Module, batch: Batch, at_head: Callable[[Batch, Logits], Any]) -> Any:
        with phase(Phase.FORWARD):
            output = chunk(batch, partial(at_head, batch))
        batch.rotations.clear()  # else every micro-batch's cos and sin would last the whole step
        return output

    def forward(chunk: nn.Module, batch: Batch) -> Any:
        if reference_chunks and not is_pipelined:  # just in time, so that only one micro-batch's result is held
            with torch.no_grad():
                run(reference_chunks[0], batch, keep)
        return run(chunk, batch, loss)

    if reference_chunks and is_pipelined:
        _schedule(reference_chunks, batches, partial(run, at_head=keep), train=False)
    _schedule(chunks, batches, forward, train=train)
    return totals * (parallel_state.get_tensor_model_parallel_rank() == 0)


def _schedule(
    chunks: Sequence[nn.Module], batches: list[Batch], forward: Callable[[nn.Module, Batch], Any], *, train: bool
) -> None:
    """On the last chunk, `forward` returns what Megatron expects of a loss function."""
    for chunk in chunks:
        chunk.train(train)
    link = _link(chunks, batches)
    with torch.set_grad_enabled(train):
        get_forward_backward_func()(
            forward_step_func=lambda batches, chunk: (forward(chunk, next(batches)), lambda output: output),
            data_iterator=[iter(batches) for _ in chunks],
            model=list(chunks),
            num_microbatches=len(batches),
            seq_length=len(batches[0].samples[0].tokens),
            micro_batch_size=batches[0].sequences,
            forward_only=not train,
            p2p_communicator=link,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
    link.finish_sending()


def _link(chunks: Sequence[nn.Module], batches: list[Batch]) -> PipelineLink:
    models: list[Any] = [getattr(chunk, "module", chunk) for chunk in chunks]  # without DDP

    def elements(end: str, batch: int, chunk: int) -> int:
        model = models[chunk]
        return sum(map(math.prod, model.crossing(getattr(model.span, end), batches[batch])))

    return PipelineLink(
        models[0].config, len(batches), len(models), partial(elements, "start"), partial(elements, "stop")
    )
