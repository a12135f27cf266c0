"""The planner's step times, against published ones and against what each cause must do."""

from dataclasses import replace

import pytest

from benchmarks.planner_error import BRIDGE_SECONDS, best_step
from hdtrain.config.compose import compose
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import GIB, Hardware

DENSE, MOE = "+stage=hd1 model=qwen3-8b", "+stage=hd1 model=qwen3-30b-a3b"
SHALLOW = "model.layers=4 data.seq_len=4096 train.global_batch=64 train.recompute=false train.micro_batch=1"


def time_of(keys, gpus=8, **hardware):
    config = compose([*SHALLOW.split(), *keys.split()])
    return Estimator(config, Hardware(**hardware), [4096]).estimate(config, gpus).time


@pytest.mark.parametrize("model", BRIDGE_SECONDS)
def test_the_best_step_is_within_a_tenth_of_the_published_one(model):
    assert best_step(model, Hardware()).seconds == pytest.approx(BRIDGE_SECONDS[model], rel=0.1)


def test_a_step_is_no_shorter_than_its_launches():
    fast, slow = (time_of(MOE, launch_microseconds=each) for each in (1, 1000))
    assert fast.host == 0 and slow.kernels == fast.kernels
    assert slow.total == pytest.approx(8 * 4 * 145e-3, rel=0.05)  # micro-batches, layers, and a layer's launches


def test_the_same_flops_take_longer_in_more_and_narrower_experts():
    no_head = f"{MOE} model.vocab=256"
    wide, narrow = (
        time_of(f"{no_head} model.moe.experts={16 * parts} model.moe.top_k={parts} model.moe.hidden={6144 // parts}")
        for parts in (1, 8)
    )
    assert narrow.kernels > 1.05 * wide.kernels


def test_data_parallel_messages_hide_behind_a_micro_batch_only_as_far_as_it_lasts():
    parameters = 4 * 193e6 + 2 * 151936 * 4096
    sending = 6 * parameters * 7 / 8 / 300e9
    hidden, exposed = (time_of(f"{DENSE} parallel.overlap={switch}").update for switch in ("on", "off"))
    assert exposed - hidden == pytest.approx(sending, rel=0.01)
    assert time_of(DENSE, node_bandwidth=3).update > 90 * sending


def test_a_layout_that_waits_for_its_host_gets_a_larger_micro_batch():
    # Only a pipeline both fits and sends little, and its default is one sequence.
    config = compose([*DENSE.split(), "model.layers=8", "data.seq_len=256", "train.global_batch=64"])
    estimator = Estimator(config, Hardware(36, node_bandwidth=10), [256])
    best = estimator.fitting(2)[0]
    assert best.config.parallel.pp == 2 and f"train.micro_batch={best.micro_batch}" in best.overrides(config)
    single = estimator.estimate(replace(best.config, train=config.train), 2)
    assert single.micro_batch == 1 and single.seconds > 1.2 * best.seconds


def test_a_margin_of_memory_is_worth_a_little_time_but_not_much():
    config = compose([*DENSE.split(), "data.seq_len=4096", "train.global_batch=1024"])
    estimator = Estimator(config, Hardware(), [4096])
    fitting = estimator.fitting(16)
    fastest, chosen = fitting[0], estimator.recommended(fitting)
    assert fastest.peak_memory > 71 * GIB and chosen.peak_memory < 62 * GIB and chosen.seconds < 1.03 * fastest.seconds
    slower = [each for each in fitting if each.seconds > 1.03 * fastest.seconds]
    assert estimator.recommended([fastest, *slower]) is fastest
