"""The two checks that every layout runs under find planted faults, and the replay's times are those worked by hand."""

import math
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch

from hdtrain.step.trainer import Trainer
from tests.parallel.planted import SIDE
from tests.support.layouts import run_steps
from tests.support.poison import poisoned
from tests.support.processes import run_module
from tests.support.recording import Call, Compute, Copy, Message, Read, Wait
from tests.support.replay import Deadlock, Machine, Mismatch, assert_runs_on_nccl, replay

ROW = 4 * SIDE  # bytes
SLOW = Machine(flops=2 * SIDE**3, memory=math.inf, node=1.5 * ROW, latency=0)  # a second a matmul, two for three rows


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    file = tmp_path_factory.mktemp("planted") / "results"
    run_module(2, "tests.parallel.planted", file)
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize(
    ("program", "error", "message"),
    [
        ("both_send_first", Deadlock, r"rank 1: send .* at parallel/planted.py:\d+ both_send_first"),
        ("matched_by_tag", Mismatch, "A send and its receive differ"),
        ("other_reductions", Mismatch, "rank 1: all_reduce .*MAX"),
        ("waits_for_the_device", AssertionError, "The host waits"),
    ],
)
def test_a_fault_that_gloo_runs_through_is_found(planted, program, error, message):
    with pytest.raises(error, match=message):
        assert_runs_on_nccl(planted[program])


def test_a_batch_may_send_first_on_both_ranks(planted):
    assert_runs_on_nccl(planted["both_send_first_in_a_batch"])


@pytest.mark.parametrize(("program", "hidden", "exposed"), [("exchange", 0, 2), ("exchange_beside_a_matmul", 0.5, 1)])
def test_a_matmul_before_the_wait_hides_its_own_length(planted, program, hidden, exposed):
    timeline = replay(planted[program], SLOW)
    assert timeline.seconds == pytest.approx(3)
    assert timeline.hidden(lambda call: call.kind == "all_to_all") == pytest.approx(hidden)
    assert timeline.exposed().total() == pytest.approx(exposed)
    assert (timeline.sent(bool), timeline.sent(bool, across_nodes=True)) == (4 * ROW, 0)
    assert replay(planted[program], replace(SLOW, node_gpus=1)).sent(bool, across_nodes=True) == 4 * ROW


@pytest.mark.parametrize(("program", "seconds"), [("reads_back", 2.75), ("reads_back_later", 2)])
def test_compute_that_is_issued_before_a_read_back_hides_it(planted, program, seconds):
    assert replay(planted[program], replace(SLOW, latency=0.75)).seconds == pytest.approx(seconds)


def reduction(group):
    return Call("all_reduce", group, (0, 1), 3 * ROW)


def test_groups_in_opposite_orders_deadlock_once_anything_waits():
    first, second = reduction("a"), reduction("b")
    overlapped = [[first, second, Wait(0), Wait(1)], [second, first, Wait(0), Wait(1)]]
    assert replay(overlapped, SLOW).seconds == pytest.approx(2)
    with pytest.raises(Deadlock):
        replay(overlapped, cold=True)
    with pytest.raises(Deadlock):
        replay([[first, Wait(0), second, Wait(2)], [second, Wait(0), first, Wait(2)]])


def test_a_read_back_keeps_the_host_from_a_call_that_another_rank_waits_for():
    device, host = reduction("a"), reduction("b")._replace(on_host=True)
    other = [host, Wait(0), device, Wait(2)]
    replay([[device, Wait(0), host, Wait(2)], other])
    with pytest.raises(Deadlock, match="Read"):
        replay([[device, Wait(0), Copy(), Read(2), host, Wait(4)], other])


def test_in_one_queue_a_call_that_waits_holds_up_the_compute_behind_it():
    record = [reduction("a"), reduction("a"), Compute([(4 * SLOW.flops, 0)]), Wait(0), Wait(1)]
    seconds = [replay([record] * 2, replace(SLOW, one_queue=each)).seconds for each in (False, True)]
    assert seconds == pytest.approx([4, 6])


def test_a_call_that_a_rank_leaves_out_is_found():
    send = Call("send", "a", (0, 1), 4, (Message(0, 1, 4),))
    for call, message in ((reduction("a"), "never make this call"), (send, "1 sends meet 0 receives")):
        with pytest.raises(Mismatch, match=message):
            replay([[call, Wait(0)], []])


def test_a_result_is_nan_until_its_wait(planted):
    early, late = planted["reads_before_the_wait"]
    assert all(map(math.isnan, early)) and late == [2] * 4


def test_a_write_to_what_is_being_sent_is_found(planted):
    assert "written or freed" in planted["writes_before_the_wait"]


def test_empty_tensors_are_nan():
    with poisoned():
        assert torch.empty(3).isnan().all() and torch.ones(1).new_empty(3).isnan().all()


def test_a_late_wait_for_weights_is_found():
    """In one process a gather changes nothing, so only the poison can tell."""

    class WaitingLate(Trainer):
        def __init__(self, chunks, *arguments):
            super().__init__(chunks, *arguments)
            (ddp,), norm = self.optimizer.wrapped, chunks[0].head.norm
            ddp.remove_forward_pre_hook_handles[norm].remove()
            norm.register_forward_hook(ddp._make_forward_pre_hook())

    overrides = ["parallel.overlap=on", "model.moe.experts=0"]
    with mock.patch("tests.support.layouts.Trainer", WaitingLate):
        run_steps(overrides)
        with poisoned(), pytest.raises(AssertionError, match="is not finite"):
            run_steps(overrides)
