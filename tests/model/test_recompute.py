"""Each level of recomputation against none: the same bits, and the memory and FLOPs that the planner counts."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hdtrain.config.lora import NO_LORA, LoRAConfig
from hdtrain.config.schema import OptimConfig, ParallelConfig
from hdtrain.data.sample import pack
from hdtrain.distributed.placement import first_key
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.model.batch import Batch
from hdtrain.model.moe.router import routers_of
from hdtrain.partition.flops import repeated_flops
from hdtrain.planner.activations import MicroBatch, freed_activations, head_activations, layer_activations, rope_bytes
from hdtrain.spec.lora import is_adapter
from hdtrain.spec.recompute import Recomputation, Recompute
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from tests.families.cases import CASES, NEW_PARTS, model_and_method
from tests.model.test_fused import CONFIG
from tests.planner.live_bytes import LiveBytes
from tests.support.models import Weights, random_adapters, random_case, random_samples, random_weights
from tests.support.processes import run_module
from tests.support.selection import exhaustive_among

pytestmark = pytest.mark.usefixtures("one_rank")
FAMILIES = exhaustive_among(CASES, CASES.keys() - {*NEW_PARTS, "qwen3_moe", "ministral3"})


def build(plan, levels, lora=NO_LORA, **execution):
    weights = Weights(random_weights(plan.model, plan.streams, 0) | random_adapters(plan.model, lora, 0))
    return build_chunks(plan, Execution(recompute=Recomputation(tuple(levels)), **execution), 1, weights, lora)[0]


def assert_no_level_changes_a_bit(plan, trains=lambda key: True, **options):
    def results(*levels):
        model = build(plan, levels, **options)
        for parameter in model.parameters():
            parameter.requires_grad_(trains(first_key(parameter)))
        outputs = [model(Batch(random_samples(seed, 2, 20, plan.model.vocab))) for seed in range(2)]
        for loss, _ in outputs:  # two in flight, as in a pipeline
            loss.backward()
        statistics = [(router.load, router.balance_terms) for router in routers_of([model])]
        return outputs, statistics, {name: parameter.grad for name, parameter in model.named_parameters()}

    expected = results(Recompute.NOTHING)
    assert any(gradient is not None and gradient.any() for gradient in expected[2].values())
    for levels in ([Recompute.PROJECTIONS], [Recompute.LAYER], reversed(Recompute)):
        torch.testing.assert_close(results(*levels), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_level_changes_a_bit_of_any_family(family):
    assert_no_level_changes_a_bit(make_plan(*model_and_method(family), 3))


@pytest.mark.parametrize("seed", range(8))
def test_nor_with_any_cache_adapters_or_frozen_weights(seed):
    model, hd, streams = random_case(seed)
    plan = make_plan(model, replace(hd, kv=("separate", "shared", "shared_intra")[seed % 3]), streams)
    lora, trains = [
        (NO_LORA, lambda key: True),
        (NO_LORA, lambda key: key.startswith("embedding")),
        (LoRAConfig(3), is_adapter),
        (LoRAConfig(3, targets=["k", "down"]), is_adapter),
    ][seed % 4]
    assert_no_level_changes_a_bit(plan, trains, lora=lora, precision="bf16" if seed < 2 else "fp32")


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_nor_fused(precision):
    assert_no_level_changes_a_bit(make_plan(CONFIG.model, CONFIG.hd, 4), fuse=True, precision=precision)


@pytest.mark.long
def test_nor_on_two_ranks():
    assert run_module(2, "tests.model.recomputed_ranks").count("the same bits") == 2 * 7


@pytest.mark.parametrize("family", FAMILIES)
def test_each_level_keeps_and_repeats_what_is_planned(family):
    plan, sample = make_plan(*model_and_method(family), 4), pack([np.arange(64)], 64)
    planned = MicroBatch(plan, ParallelConfig(), 64, width=4)
    everything = sum(layer_activations(planned, layer) for layer in plan.layers)
    everything += head_activations(planned) + rope_bytes(planned, range(len(plan.layers)))
    grouped = {torch.ops.aten._grouped_mm: lambda rows, matrices, *args, **unused: 2 * math.prod(rows) * matrices[2]}
    experts = sum(layer.moe for layer in plan.layers) * plan.model.moe.experts
    padding = experts * 4 * plan.model.hidden * plan.model.moe.hidden  # a row for each
    flops = {}
    for level in (Recompute.ELEMENTWISE, Recompute.GATE_UP, Recompute.PROJECTIONS):
        model = build(plan, [level])
        Trainer([model], OptimConfig(), 1)  # so that the head adds its gradient to DDP's buffer
        with LiveBytes() as live:
            loss, _ = model(Batch([sample]))
            gc.collect()
        freed = sum(freed_activations(planned, layer)[level] for layer in plan.layers)
        assert everything - freed == pytest.approx(live.now, rel=0.1), level

        with FlopCounterMode(display=False, custom_mapping=grouped) as counter:
            loss.backward()
        flops[level] = counter.get_total_flops()
        repeated = sum(repeated_flops(plan, layer, level, [64]) for layer in plan.layers)
        assert flops[level] - flops[Recompute.ELEMENTWISE] == repeated + (level >= Recompute.GATE_UP) * padding


def test_the_backward_pass_leaves_no_rope_tables():
    plan = make_plan(CONFIG.model, CONFIG.hd, 2)
    batch = Batch(random_samples(0, 1, 20, plan.model.vocab))
    build(plan, [Recompute.ELEMENTWISE])(batch)[0].backward()
    assert not batch.rotations
