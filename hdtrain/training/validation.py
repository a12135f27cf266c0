"""Loss and bits per byte on held-out text, and what a comparison of two runs needs beside them."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.data.loader.stage import StageData
from hdtrain.data.sample import NO_TARGET, Sample, blank_like, count_targets
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.distributed import world
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.objectives.base import NextToken
from hdtrain.step.pipeline import run_schedule
from hdtrain.step.trainer import Trainer

Chunks = Sequence[HiddenDecodingModel]
Respell = Callable[[Sample], list[Sample]] | None  # to the sequences in which the model reads its text
DETAIL_VERSION = 1


@dataclass
class Validation:
    metrics: dict[str, float] = field(default_factory=dict)  # `valid_loss` and `valid_bpb`, also by source and set
    detail: dict[str, Any] = field(default_factory=dict)  # of the main set: a line of validation.jsonl


def validate(chunks: Chunks, data: StageData, micro_batch: int, respell: Respell = None) -> Validation:
    """Every rank calls this, and gets the same result. It is empty without held-out text."""
    result = Validation()
    if samples := data.as_text(data.validation):
        with _stream_similarities(chunks) as similarities:
            losses = _summed_losses(chunks, samples, micro_batch, respell)
        result.metrics = _metrics(losses, samples, data.tokenizer)
        result.detail = {
            "version": DETAIL_VERSION,
            "text": f"{zlib.crc32(np.stack([(each.tokens, each.targets) for each in samples]).tobytes()):08x}",
            "targets": list(map(count_targets, samples)),
            "losses": [loss if math.isfinite(loss) else None for loss in losses],
            "stream_similarity": min(filter(math.isfinite, similarities), default=None),
        }
    # The sources share their passes, as one alone may have fewer sequences than there are ranks.
    for sets in filter(None, [data.source_validation, *({name: held} for name, held in data.validation_sets.items())]):
        texts = {name: data.as_text(held) for name, held in sets.items()}
        remaining = iter(_summed_losses(chunks, list(chain(*texts.values())), micro_batch, respell))
        for name, samples in texts.items():
            found = _metrics(list(islice(remaining, len(samples))), samples, data.tokenizer)
            result.metrics |= {f"{key}/{name}": value for key, value in found.items()}
    return result


def validate_objective(trainer: Trainer, data: StageData) -> dict[str, float]:
    """The objective's own loss and metrics on the main set, unless that is the next-token loss."""
    if not data.validation or isinstance(trainer.objective, NextToken):
        return {}
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    padded, micro_batch = _in_whole_rounds(data.validation, trainer.micro_batch)
    totals = run_schedule(
        trainer.chunks,
        padded[rank::ranks],
        micro_batch,
        train=False,
        objective=trainer.objective,
        reference_chunks=trainer.reference_chunks,
    )
    dist.all_reduce(totals)
    count, *sums = totals.tolist()
    names = ["valid_objective", *(f"valid_objective/{name}" for name in trainer.objective.metrics)]
    return {name: value / count for name, value in zip(names, sums, strict=True)} if count else {}


def _in_whole_rounds(samples: list[Sample], micro_batch: int) -> tuple[list[Sample], int]:
    """With blank ones, so that all ranks run as many micro-batches, in whole rounds of the pipeline."""
    ranks = parallel_state.get_data_parallel_world_size()
    micro_batch = min(micro_batch, -(-len(samples) // ranks))
    round_size = ranks * micro_batch * parallel_state.get_pipeline_model_parallel_world_size()
    return samples + [blank_like(samples[0])] * (-len(samples) % round_size), micro_batch


def _summed_losses(chunks: Chunks, samples: list[Sample], micro_batch: int, respell: Respell = None) -> list[float]:
    """Of each sequence."""
    if respell:
        parts = list(map(respell, samples))
        remaining = iter(_summed_losses(chunks, list(chain(*parts)), micro_batch))
        return [sum(islice(remaining, len(each))) for each in parts]
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    padded, micro_batch = _in_whole_rounds(samples, micro_batch)
    own: list[Tensor] = []
    run_schedule(chunks, padded[rank::ranks], micro_batch, train=False, losses_by_sequence=own)
    losses = torch.zeros(len(padded), dtype=torch.float64, device=world.device())
    if own and parallel_state.get_tensor_model_parallel_rank() == 0:
        losses[rank::ranks] = torch.cat(own)
    dist.all_reduce(losses)
    return losses[: len(samples)].tolist()


def _metrics(losses: list[float], samples: list[Sample], tokenizer: Tokenizer | None) -> dict[str, float]:
    targets = np.concatenate([sample.targets for sample in samples])
    targets = targets[targets != NO_TARGET]
    if not len(targets):
        return {}
    result = {"valid_loss": sum(losses) / len(targets)}
    if tokenizer is not None and (size := int(tokenizer.byte_lengths[targets[targets < tokenizer.size]].sum())):
        result["valid_bpb"] = sum(losses) / math.log(2) / size
    return result


@contextmanager
def _stream_similarities(chunks: Chunks) -> Iterator[list[float]]:
    """Once the block ends, the list has each layer's mean cosine between two streams of a token, or NaN."""
    plan = chunks[0].plan
    found: list[float] = []
    sums = torch.zeros(len(plan.layers), 2, dtype=torch.float64, device=world.device())

    def add(layer: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Any]) -> None:
        x, n, tp_rank = outputs[0], plan.streams, parallel_state.get_tensor_model_parallel_rank()
        real = inputs[1].real[tp_rank * len(x) : (tp_rank + 1) * len(x)]
        cosines = (F.normalize(x.float(), dim=-1).sum(1).square().sum(-1) - n) / (n * (n - 1))
        sums[layer.plan.index] += torch.stack([(cosines * real).sum(), real.sum()])

    with ExitStack() as hooks:
        for layer in (layer for chunk in chunks for layer in chunk.layers):
            if len(layer.plan.needed) == plan.streams > 1:  # type: ignore[union-attr,arg-type]
                hooks.enter_context(layer.register_forward_hook(add))
        yield found
    dist.all_reduce(sums)
    found += (sums[:, 0] / sums[:, 1]).tolist()


def describe(metrics: dict[str, float]) -> str:
    def of(suffix: str) -> str:
        bits = metrics.get(f"valid_bpb{suffix}")
        return f"{metrics[f'valid_loss{suffix}']:.4f}" + ("" if bits is None else f" ({bits:.4f} bits per byte)")

    suffixes = [key.removeprefix("valid_loss") for key in metrics if key.startswith("valid_loss")]
    losses = [f"{suffix[1:]} {of(suffix)}".strip() for suffix in suffixes]
    of_objective = (key for key in metrics if key.startswith("valid_objective"))
    named = [f"{key.removeprefix('valid_').removeprefix('objective/')} {metrics[key]:.4f}" for key in of_objective]
    return "; ".join(losses + named)
