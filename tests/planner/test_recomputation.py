"""What `train.recompute=auto` chooses."""

from dataclasses import replace

import pytest

from hdtrain.config.compose import compose
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.planner.recomputation import least_recomputation
from hdtrain.spec.recompute import Recompute
from tests.null_gpu.shapes import SHORT_OF_MEMORY
from tests.support.commands import refusal, small_run

EIGHT_B = ("+stage=hd4", "model=qwen3-8b", "data.seq_len=8192", "train.global_batch=64", "train.micro_batch=1")


def estimate(overrides, gpus, memory_gib=80):
    config = compose(overrides)
    return Estimator(config, replace(Hardware(), memory_gib=memory_gib), [config.data.seq_len]).estimate(config, gpus)


@pytest.mark.parametrize(
    ("missing", "expected"), [(0, [0, 0]), (1, [1, 0]), (3, [1, 1]), (4, [2, 1]), (12, [3, 3]), (99, [5, 5])]
)
def test_it_takes_the_fewest_steps_that_free_enough(missing, expected):
    freed = [[0, 2, 4, 6, 8, 10], [0, 1, 1, 6, 8, 10]]  # the second layer has no experts

    def fits(levels):
        return sum(freed[layer][level] for layer, level in levels.items()) >= missing

    assert list(least_recomputation([0, 1], lambda layer, level: freed[layer][level], fits).values()) == expected


@pytest.mark.parametrize(("shape", "most"), list(zip(SHORT_OF_MEMORY, (0.02, 0.15, 0.2, 0.02), strict=True)))
def test_little_is_repeated_where_little_is_missing(shape, most):
    gpus, overrides = SHORT_OF_MEMORY[shape]
    chosen = estimate(overrides, gpus)
    assert not estimate([*overrides, "train.recompute=false"], gpus).fits
    assert chosen.fits and 71 * GIB < chosen.peak_memory <= 72 * GIB and chosen.repeated <= most


def test_less_memory_takes_more_from_nothing_to_every_layer():
    run = *EIGHT_B, "parallel.tp=2"
    chosen = [estimate(run, 16, memory) for memory in (200, 110, 80, 60, 53, 20)]
    assert [max(each.recomputation.levels) for each in chosen] == [0, 1, 3, 4, 5, 5]
    assert [each.fits for each in chosen] == 5 * [True] + [False]
    assert [each.seconds for each in chosen] == sorted(each.seconds for each in chosen)
    for auto, setting in ((chosen[0], "false"), (chosen[-1], "true")):
        given = estimate([*run, f"train.recompute={setting}"], 16)
        assert (auto.peak_memory, auto.repeated) == (given.peak_memory, given.repeated)
    # A `full` layer costs more to repeat than an `intra` one.
    whole = [index for index, level in enumerate(chosen[-2].recomputation.levels) if level == Recompute.LAYER]
    assert whole and all(index % 4 != 3 for index in whole)


def test_each_pipeline_rank_recomputes_what_its_micro_batches_in_flight_demand():
    chosen = estimate([*EIGHT_B, "parallel.pp=4"], 16)
    highest = [max(map(chosen.recomputation.of, rank.spans[0])) for rank in chosen.ranks]
    assert chosen.fits and highest == sorted(highest, reverse=True) and highest[0] > highest[-1] == Recompute.NOTHING


def test_another_value_is_refused(tmp_path, corpus):
    message = refusal("train", "+stage=hd1", *small_run(tmp_path, corpus, "train.recompute=selective"))
    assert "train.recompute is 'selective'. Choose from: auto, true, false." in message
