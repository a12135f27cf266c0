"""Loss and bits per byte on held-out text."""

import math
from collections.abc import Sequence

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain.data.sample import NO_TARGET, pack
from hdtrain.data.stage import StageData
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.pipeline import run_schedule


def validate(chunks: Sequence[HiddenDecodingModel], data: StageData | None, micro_batch: int) -> dict[str, float]:
    """`valid_loss`, and `valid_bpb` where a tokenizer says how many bytes a token is. Empty without held-out text."""
    if data is None or not data.validation:
        return {}
    samples = data.validation
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    micro_batch = min(micro_batch, -(-len(samples) // ranks))
    # All ranks run as many micro-batches, in whole rounds of the pipeline.
    round_size = ranks * micro_batch * parallel_state.get_pipeline_model_parallel_world_size()
    padded = samples + [pack([], len(samples[0].tokens))] * (-len(samples) % round_size)
    totals = run_schedule(chunks, padded[rank::ranks], micro_batch, train=False)
    dist.all_reduce(totals)
    loss, count = totals.tolist()
    if not count:
        return {}

    result = {"valid_loss": loss / count}
    if data.tokenizer is not None:
        targets = np.concatenate([sample.targets for sample in samples])
        targets = targets[(targets != NO_TARGET) & (targets < data.tokenizer.size)]
        if size := int(data.tokenizer.byte_lengths[targets].sum()):
            result["valid_bpb"] = loss / math.log(2) / size
    return result


def describe(result: dict[str, float]) -> str:
    bits = f" ({result['valid_bpb']:.4f} bits per byte)" if "valid_bpb" in result else ""
    return f"{result['valid_loss']:.4f}{bits}"
