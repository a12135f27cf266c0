"""The calls of a pipeline of any size, from the real schedule in one process. Its chunks only declare their FLOPs."""

import math
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from hdtrain.distributed.point_to_point import gradient_groups
from hdtrain.distributed.scope import megatron_scope
from hdtrain.distributed.settings import Execution, transformer_config
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.partition.flops import TRAINING_PASSES
from hdtrain.partition.pipeline import layer_costs, split_layers
from hdtrain.step.pipeline import _schedule
from tests.support.recording import Compute, recording

# isort: split
from megatron.core import parallel_state
from megatron.core.enums import ModelType


class _Chunk(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, plan, tp, config, span, flops, shrink, record):
        super().__init__()
        self.plan, self.tp, self.config, self.span = plan, tp, config, span
        self.flops, self.shrink, self.record = flops, shrink, record

    def crossing(self, boundary, batch):
        return [(math.prod(shape) // self.shrink,) for shape in HiddenDecodingModel.crossing(self, boundary, batch)]

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, batch):
        self.record.append(Compute([(self.flops, 0)]))
        x = torch.zeros((), dtype=torch.bfloat16, requires_grad=True) if self.received is None else self.received
        if (x := x.sum()).requires_grad:
            x.register_hook(lambda _: self.record.append(Compute([((TRAINING_PASSES - 1) * self.flops, 0)])))
        if size := sum(map(math.prod, self.crossing(self.span.stop, batch))):
            return x.expand(size).clone()
        return x, torch.ones((), dtype=torch.int32), None


def chunk_flops(plan, parallel, seq_len):
    """Of one sequence's forward pass, on one rank of each chunk."""
    costs, spans = layer_costs(plan, [seq_len]), split_layers(plan, parallel, seq_len)
    return [sum(costs[span.start : span.stop]) // (parallel.tp * parallel.cp) for span in spans]


def pipeline_records(plan, parallel, seq_len, runs, shrink=1):
    """Of one rank of each stage. A run is the length of each micro-batch's sequence, and whether it trains.

    Messages have `shrink` times fewer elements. No process group may exist.
    """
    pp, vpp, records = parallel.pp, parallel.vpp, []
    parts = list(zip(split_layers(plan, parallel, seq_len), chunk_flops(plan, parallel, seq_len), strict=True))
    for rank in range(pp):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=pp)
        with megatron_scope():
            parallel_state.initialize_model_parallel(1, pp, vpp if vpp > 1 else None, create_gloo_process_groups=False)
        with megatron_scope(), gradient_groups(timedelta(minutes=1)), recording() as record:
            config = transformer_config(plan, Execution("bf16", replace(parallel, tp=1, cp=1, ep=1, etp=1)))
            chunks = [_Chunk(plan, parallel.tp, config, *part, shrink, record) for part in parts[rank::pp]]
            for lengths, train in runs:
                samples = [SimpleNamespace(tokens=range(parallel.tokens_per_rank(length))) for length in lengths]
                batches = [SimpleNamespace(tokens=each.tokens, sequences=1, samples=[each]) for each in samples]
                _schedule(chunks, batches, lambda chunk, batch: chunk(batch), train=train)
        records.append(record)
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    return records
