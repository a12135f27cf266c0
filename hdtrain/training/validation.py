"""Loss and bits per byte on held-out text, and what a comparison of two runs needs beside them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.data.sample import NO_TARGET, Sample, pack
from hdtrain.data.stage import StageData
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.engine import world
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.pipeline import run_schedule

Chunks = Sequence[HiddenDecodingModel]
DETAIL_VERSION = 1


@dataclass
class Validation:
    metrics: dict[str, float] = field(default_factory=dict)  # `valid_loss` and `valid_bpb`, and those of named sets
    detail: dict[str, Any] = field(default_factory=dict)  # of the main set: a line of validation.jsonl


def validate(chunks: Chunks, data: StageData | None, micro_batch: int) -> Validation:
    """Every rank calls this, and gets the same result. It is empty without held-out text."""
    result = Validation()
    if data is None:
        return result
    if samples := data.validation:
        with _stream_similarities(chunks) as similarities:
            losses = _summed_losses(chunks, samples, micro_batch)
        result.metrics = _metrics(losses, samples, data.tokenizer)
        result.detail = {
            "version": DETAIL_VERSION,
            "text": f"{zlib.crc32(np.stack([(each.tokens, each.targets) for each in samples]).tobytes()):08x}",
            "targets": [int((sample.targets != NO_TARGET).sum()) for sample in samples],
            "losses": [loss if math.isfinite(loss) else None for loss in losses],
            "stream_similarity": min(filter(math.isfinite, similarities), default=None),
        }
    for name, samples in data.validation_sets.items():
        found = _metrics(_summed_losses(chunks, samples, micro_batch), samples, data.tokenizer)
        result.metrics |= {f"{key}/{name}": value for key, value in found.items()}
    return result


def _summed_losses(chunks: Chunks, samples: list[Sample], micro_batch: int) -> list[float]:
    """Of each sequence."""
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    micro_batch = min(micro_batch, -(-len(samples) // ranks))
    # All ranks run as many micro-batches, in whole rounds of the pipeline.
    round_size = ranks * micro_batch * parallel_state.get_pipeline_model_parallel_world_size()
    padded = samples + [pack([], len(samples[0].tokens))] * (-len(samples) % round_size)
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
    return "; ".join(f"{suffix[1:]} {of(suffix)}".strip() for suffix in suffixes)
