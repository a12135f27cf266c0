"""Run on four ranks by test_costs.py: each compares its own chunks with the planner's estimate."""

import gc
import os

import numpy as np
import torch

from hdtrain.distributed import world

# isort: split
from megatron.core import parallel_state

from hdtrain.config.compose import compose
from hdtrain.data.sample import pack
from hdtrain.distributed.settings import execution_of
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import Hardware
from hdtrain.run.allocation import allocate
from hdtrain.training.start import build_trainer
from tests.planner.live_bytes import LiveBytes
from tests.support.commands import SMALL
from tests.support.models import random_samples

MODEL = "+stage=hd4 train.precision=fp32 model.output_gate=true model.qkv_bias=true model.moe.shared_hidden=8"
LAYOUTS = [
    "parallel.tp=2 parallel.pp=2 parallel.ep=2 model.tied_head=true",
    "parallel.tp=2 parallel.pp=2 parallel.vpp=2 model.kv_heads=1",
    "parallel.pp=4 hd.skip=false",
    "parallel.ep=2",
    "parallel.cp=2 parallel.pp=2 parallel.ep=2",
]
CONTEXT_MODELS = [
    "model=tiny-moe",
    "model=tiny-dense hd.skip=false",
    "model=tiny-dense train.recompute=true",
    "model=tiny-dense train.recompute=true model.heads=4 model.kv_heads=4 model.ffn_hidden=32",  # keys dominate
]


def check(layout):
    config = compose([*SMALL, *MODEL.split(), *layout.split()])
    estimate = Estimator(config, Hardware(), [32]).estimate(config, gpus=4)
    with world.layout(config.parallel):
        planned = estimate.ranks[parallel_state.get_pipeline_model_parallel_rank()]
        trainer, sent = build_trainer(config, execution_of(config), allocate(config).micro_batch), []
        for chunk in trainer.chunks:
            if not chunk.post_process:
                chunk.register_forward_hook(lambda chunk, inputs, packed: sent.append(packed.nbytes))
        trainer.step(random_samples(0, estimate.micro_batch * estimate.micro_batches, 32, 257), lr=0)
        assert planned.parameters == sum(p.numel() for chunk in trainer.chunks for p in chunk.parameters())
        assert planned.sent_forward * estimate.micro_batches == sum(sent)
        moments = sum(each.nbytes for shard in trainer.optimizer.owned() for each in shard.state.values())
        # The optimizer shares out padded buffers.
        torch.testing.assert_close(float(planned.memory.optimizer), float(moments), rtol=0.05, atol=0)
    os.write(1, b"as planned\n")


def check_context_memory(settings):
    """What a forward pass leaves on a rank, and the peak of the backward pass, with and without the other three."""
    kept = {}
    for cp in (1, 4):
        sizes = f"data.seq_len=512 train.global_batch={4 // cp} parallel.cp={cp}"
        config = compose(f"+stage=hd4 train.precision=fp32 {sizes} {settings}".split())
        planned = Estimator(config, Hardware(), [512]).estimate(config, gpus=4).ranks[0].memory
        with world.layout(config.parallel):
            (model,) = build_trainer(config, execution_of(config), allocate(config).micro_batch).chunks
            batch = (Batch if cp == 1 else ContextBatch)([pack([np.arange(512) % 256], 512)])
            with LiveBytes() as live:
                loss, _ = model(batch)
                gc.collect()
                kept[cp] = live.now
                loss.backward()
        assert 0.9 < planned.activations / kept[cp] < 1.1
        assert 0.95 < (planned.activations + planned.workspace) / live.peak < 1.3
    assert kept[4] <= 0.3 * kept[1]
    os.write(1, b"as planned\n")


if __name__ == "__main__":
    for layout in LAYOUTS:
        check(layout)
    for settings in CONTEXT_MODELS:
        check_context_memory(settings)
    world.stop()
