"""Overlapped reduction and gathering against the plain ones, on two real ranks."""

import pytest

from hdtrain.checkpoint.reader import EXP_AVG
from tests.gpu.overlap_runs import OVERLAP_CASES
from tests.support.commands import metrics, saved_tensors
from tests.support.models import assert_same_tensors
from tests.support.processes import run_module


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("overlap")
    run_module(2, "tests.gpu.overlap_runs", folder, corpus)
    return folder


@pytest.mark.parametrize("case", OVERLAP_CASES)
def test_losses_validation_and_checkpoints_are_the_same(two_ranks, case):
    on, off = (two_ranks / f"{list(OVERLAP_CASES).index(case)}-{mode}" for mode in ("on", "off"))
    assert int((on / "waits").read_text()) > 0 or case == "tables without a gradient"
    assert int((off / "waits").read_text()) == 0
    for key in ("loss", "grad_norm", "valid_loss"):
        overlapped, plain = ([line[key] for line in metrics(run / "hd2") if key in line] for run in (on, off))
        assert len(plain) >= 2 and overlapped == pytest.approx(plain, rel=1e-6)
    for section in (None, EXP_AVG):
        assert_same_tensors(saved_tensors(on / "hd2", section), saved_tensors(off / "hd2", section), 1e-5)


def test_the_start_up_check_sees_weights_that_are_read_before_their_gather(two_ranks):
    assert (two_ranks / "checks").read_text() == "[True, False]"
