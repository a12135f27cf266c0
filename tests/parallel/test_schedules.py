"""Pipelines of more shapes than real ranks could afford, in the replay."""

import math
import sys

import pytest

from hdtrain.config.compose import compose
from hdtrain.distributed import world
from hdtrain.method.plan import make_plan
from hdtrain.partition.timeline import step_length
from tests.support.layouts import MODEL
from tests.support.replay import Machine, assert_runs_on_nccl, replay
from tests.support.schedules import chunk_flops, pipeline_records

LENGTH = 24


@pytest.fixture(autouse=True)
def no_process_group(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # each group adds its rank to it
    world.stop()


def layout(pp, vpp):
    config = compose([*MODEL, "model.layers=17", "hd.layout=intra-full", f"parallel.pp={pp}", f"parallel.vpp={vpp}"])
    return make_plan(config.model, config.hd, 4), config.parallel, LENGTH


@pytest.mark.parametrize(("pp", "vpp"), [(2, 1), (5, 1), (2, 2), (2, 3), (3, 2), (4, 4), (5, 3)])
def test_no_schedule_deadlocks_or_exchanges_shapes(pp, vpp):
    """Each micro-batch has another length. The fewest leave some ranks nothing but their warm-up."""
    counts = [1] * (vpp == 1) + [pp, 2 * pp, 3 * pp]
    runs = [(range(1, count + 1), train) for train in (True, False) for count in counts]
    assert_runs_on_nccl(pipeline_records(*layout(pp, vpp), runs))
    assert_runs_on_nccl(pipeline_records(*layout(pp, vpp), runs[-1:]))  # validation may come before the first step


@pytest.mark.parametrize(("pp", "vpp"), [(4, 1), (2, 2), (4, 2), (3, 3)])
def test_a_rank_waits_for_nothing_but_its_inputs(pp, vpp):
    """As the planner assumes, which knows nothing of sends, waits and streams."""
    records = pipeline_records(*layout(pp, vpp), [([LENGTH] * 4 * pp, True)])
    replayed = replay(records, Machine(flops=1, node=math.inf, latency=0, one_queue=True)).seconds
    assert replayed == pytest.approx(step_length(chunk_flops(*layout(pp, vpp)), pp, 4 * pp), rel=0.005)
