"""The planner's counts against models that are built and run."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from hdtrain.config.compose import compose
from hdtrain.config.lora import LoRAConfig
from hdtrain.config.schema import Config, OptimConfig, ParallelConfig
from hdtrain.data.sample import pack
from hdtrain.distributed.placement import fill
from hdtrain.distributed.settings import Execution, execution_of
from hdtrain.method.plan import make_plan
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.model.norm import RMSNorm
from hdtrain.partition.flops import attended_pairs
from hdtrain.partition.parameters import (
    Held,
    active_parameters,
    backbone_parameters,
    end_parameters,
    layer_parameters,
    vocabulary_parameters,
)
from hdtrain.partition.reference import step_flops
from hdtrain.planner.activations import MicroBatch
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import Hardware
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from tests.families.cases import NEW_PARTS, model_and_method
from tests.planner.live_bytes import LiveBytes
from tests.support.models import Weights, random_adapters, random_case, random_samples, random_weights, weights_of
from tests.support.processes import run_module

pytestmark = pytest.mark.usefixtures("one_rank")
aten = torch.ops.aten


@pytest.mark.parametrize("seed", range(20))
def test_parameters_and_bytes_sent_are_those_of_real_chunks(seed):
    model, hd, streams = random_case(seed)
    hd = replace(hd, kv="separate" if seed % 3 else "shared_intra")
    plan, weights = make_plan(model, replace(hd, skip=seed % 4 > 0), streams), random_weights(model, streams, seed)
    builder, batch = Builder(plan, Execution()), Batch(random_samples(seed, 2, 12, model.vocab))
    modelled = MicroBatch(plan, ParallelConfig(), tokens=24, width=4)
    for boundary in range(1, model.layers + 1):
        for span in filter(None, (range(boundary), range(boundary, model.layers))):
            chunk = HiddenDecodingModel(builder, span)
            layers = (layer_parameters(plan, plan.layers[index], ParallelConfig()) for index in span)
            held: Held = sum(layers, end_parameters(plan, span, tp=1))
            assert held.total == sum(parameter.numel() for parameter in chunk.parameters())
            if not chunk.post_process:
                fill(chunk, weights)
                assert chunk(batch).nbytes == modelled.boundary_bytes(boundary)

    (whole,) = build_chunks(plan, Execution(), 1, weights)
    built = sum(tensor.numel() for tensor in weights_of(whole).values())
    assert backbone_parameters(plan) + vocabulary_parameters(plan) == built


@pytest.mark.long
def test_every_real_rank_holds_and_sends_what_is_planned():
    assert run_module(4, "tests.planner.real_ranks").count("as planned") == 4 * 9


@pytest.mark.parametrize(
    ("preset", "total", "active", "kinds", "mirrored"),
    [("welm-80b", 80e9, 3e9, (20, 23, 6), 16), ("welm-617b", 617e9, 23e9, (69, 0, 25), 30)],
)
def test_the_welm_presets_have_the_published_shapes(preset, total, active, kinds, mirrored):
    config = compose(["+stage=hd4", f"model={preset}"])
    plan = make_plan(config.model, config.hd, 4)
    assert backbone_parameters(plan) == pytest.approx(total, rel=0.02)
    assert round(active_parameters(plan), -9) == active
    assert tuple(sum(layer.kind == kind for layer in plan.layers) for kind in ("intra", "local", "full")) == kinds
    assert sum(layer.mirrored for layer in plan.layers) == mirrored
    assert (config.model.rope.theta, config.model.max_length) == (500_000, 256 * 1024)


@pytest.mark.parametrize(("preset", "published"), [("qwen3-8b", 8.2e9), ("qwen3-30b-a3b", 30.5e9)])
def test_the_qwen_presets_have_the_published_sizes(preset, published):
    config = compose(["+stage=hd1", f"model={preset}"])
    plan = make_plan(config.model, config.hd, 1)
    assert round(backbone_parameters(plan) + vocabulary_parameters(plan), -8) == published


def attention_flops(products, query_at, causal_at):
    """Counts the pairs that a call of the CPU kernel leaves unmasked. Torch has no formula for it."""

    def count(*args, attn_mask=None, out_val=None, **unused):
        (_, heads, queries, size), keys = args[query_at].shape, args[query_at + 1].shape[2]
        seen = torch.ones(queries, keys).tril() if args[causal_at:] == (True,) else attn_mask.isfinite()
        return products * 2 * heads * size * int(seen.sum())

    count._get_raw = True
    return count


@pytest.mark.parametrize(
    ("seed", "frozen", "rank", "kv"),
    [
        *((seed, [], 0, "separate") for seed in range(16)),
        *((seed, ["backbone", "head"], 0, "separate") for seed in range(4)),
        *((seed, [], 8, "separate") for seed in range(4)),
        *((seed, [], 0, "shared_intra") for seed in range(6)),
    ],
)
def test_flops_are_those_of_a_real_step(seed, frozen, rank, kv, monkeypatch):
    # The norm as on CUDA. The CPU's takes its sums as matrix-vector products, which the counter would add.
    monkeypatch.setattr(RMSNorm, "forward", lambda norm, x: torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps))
    model, hd, streams = random_case(seed)
    model = replace(model, vocab=40)  # no padding
    hd = replace(hd, skip=seed % 4 > 0, supervise=("final", "final", "all", "final", "sum")[seed % 5], kv=kv)
    plan = make_plan(model, hd, streams)
    # One projection in each matmul, since the zeros between the adapters of several are not counted.
    lora = LoRAConfig(rank, targets=["o", "down"])
    trainable = Trainable.of(Config(model=model, optim=OptimConfig(frozen=frozen), lora=lora))
    weights = Weights(random_weights(model, streams, seed) | random_adapters(model, lora, seed))
    trainer = Trainer(build_chunks(plan, Execution(), 1, weights, lora), OptimConfig(), 1, trainable=trainable)
    samples = [pack([np.arange(length) % 40 for length in lengths], 96) for lengths in ([96], [1, 70, 25])]
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention_flops(2, query_at=0, causal_at=4),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_flops(4, query_at=1, causal_at=7),
    }
    grouped = {aten._grouped_mm: lambda rows, matrices, *args, **unused: 2 * math.prod(rows) * matrices[2]}
    with FlopCounterMode(display=False, custom_mapping=formulas | grouped) as counter:
        trainer.step(samples, lr=0)
    assert formulas.keys() <= counter.get_flop_counts()["Global"].keys()
    padding_rows = len(samples) * model.moe.experts * sum(layer.moe for layer in plan.layers)  # one for each expert
    passes, adapter = 2 if trainable.frozen else 3, rank * (model.hidden + model.moe.hidden)
    padding = padding_rows * 2 * (passes * 3 * model.hidden * model.moe.hidden + 3 * adapter)
    assert counter.get_total_flops() == step_flops(plan, trainable, None, [96, 1, 70, 25]) + padding


@pytest.mark.parametrize("seed", range(8))
def test_shared_kv_counts_stream_0_of_the_past_and_the_rows_of_the_token(seed):
    model, hd, _ = random_case(seed)
    for layer in make_plan(model, replace(hd, kv="shared"), 3).layers:
        rows = [(token, stream) for token in range(9) for stream in range(3)]
        seen = sum(
            other == token or (stream == 0 and 0 < token - other < (layer.window or 9))
            for token in range(9)
            for other, stream in rows
        )
        assert attended_pairs(layer, 9) == layer.query_streams * seen


SHRUNK = {
    "tiny-moe": "",
    "tiny-dense": "hd.skip=false",
    "welm-80b": "model.layers=6 model.mirror_layers=2 hd.layout=count:1 model.window=32 model.hidden=64 model.heads=12 "
    "model.kv_heads=1 model.head_dim=16 model.rope.dims=4 model.vocab=512 "
    "model.moe.experts=16 model.moe.hidden=16 model.moe.shared_hidden=16",
}


@pytest.mark.parametrize(
    ("family", "kv"),
    [
        *((family, "separate") for family in ("olmo2", "qwen3_5_text", *NEW_PARTS)),
        *((family, "shared_intra") for family in ("olmo2", "deepseek_v3", "gpt_oss")),
    ],
)
def test_each_kind_of_part_keeps_about_what_is_planned(family, kv):
    config = compose(["+stage=hd4", "data.seq_len=256", "train.global_batch=1", "train.precision=fp32"])
    config.model, config.hd = model_and_method(family)
    config.hd = replace(config.hd, kv=kv)
    estimator = Estimator(config, Hardware(), [256])
    (model,) = build_chunks(estimator.plan, execution_of(config), 1, random_weights(config.model, 4, 0))
    Trainer([model], OptimConfig(), 1)
    with LiveBytes() as live:
        loss, _ = model(Batch([pack([np.arange(256)], 256)]))
        gc.collect()
    assert loss.requires_grad
    assert estimator.estimate(config, gpus=1).ranks[0].memory.activations == pytest.approx(live.now, rel=0.1)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("preset", "precision", "kv"),
    [
        ("tiny-moe", "fp32", "separate"),
        ("tiny-dense", "fp32", "separate"),
        ("tiny-dense", "fp32", "shared_intra"),
        ("welm-80b", "bf16", "separate"),
    ],
)
def test_memory_is_that_of_a_real_step(preset, precision, kv, recompute, monkeypatch):
    monkeypatch.setattr("hdtrain.planner.activations.LIBRARY_BYTES", 0)  # which only CUDA has
    settings = f"model={preset} train.precision={precision} train.recompute={recompute} {SHRUNK[preset]}"
    settings += f" train.transformer_engine=off hd.kv={kv}"
    config = compose(["+stage=hd4", "data.seq_len=256", "train.global_batch=1", *settings.split()])
    estimator = Estimator(config, Hardware(), [256])
    memory = estimator.estimate(config, gpus=1).ranks[0].memory
    chunks = build_chunks(estimator.plan, execution_of(config), 1, random_weights(config.model, 4, 0))
    trainer = Trainer(chunks, OptimConfig(), 1)

    parameters = list(chunks[0].parameters())
    states = [(state.master, *state.state.values()) for state in trainer.optimizer.owned()]
    lasting = [*parameters, *(parameter.main_grad for parameter in parameters), *tree_leaves(states)]
    size = sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in lasting}.values())
    assert memory.weights + memory.gradients + memory.optimizer == pytest.approx(size, rel=0.01)

    batch = Batch([pack([np.arange(256)], 256)])
    trainer.optimizer.zero_grad()
    with LiveBytes() as live:
        loss, _ = trainer.optimizer.wrapped[0](batch)
        gc.collect()
        kept = live.now
        loss.backward()
    assert memory.activations == pytest.approx(kept, rel=0.05)
    assert 1 <= (memory.activations + memory.workspace) / live.peak <= 1.3
