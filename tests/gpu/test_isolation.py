import os
import time

import pytest
import torch

from hdtrain.doctor import isolation
from hdtrain.doctor.finding import Finding
from hdtrain.doctor.isolation import Examiner

pytestmark = pytest.mark.long


def process_id(*unused):
    return [Finding("a check", 0, 1, str(os.getpid()))]


def raises():
    raise RuntimeError("an illegal memory access")


def test_a_check_that_crashes_raises_or_hangs_is_a_finding_and_the_next_gets_a_new_process(monkeypatch):
    with Examiner(torch.device("cpu")) as examiner:
        (first,), (second,) = (examiner.run("a check", process_id, at) for at in (0, 1))
        assert first.detail == second.detail != str(os.getpid())
        assert str(*examiner.run("it", raises)) == "it: RuntimeError: an illegal memory access"
        assert examiner.run("a check", process_id, 2)[0].detail != first.detail
        with monkeypatch.context() as patch:
            patch.setattr(isolation, "PATIENCE_SECONDS", 0.1)
            assert "did not end within" in str(*examiner.run("it", time.sleep, 600))
        assert str(*examiner.run("it", os.abort)) == "it: it ended its process (Aborted)"


def test_checks_run_here_if_no_second_process_can_use_the_device():
    with Examiner(torch.device("cuda", 7)) as examiner:
        assert examiner.run("a check", process_id)[0].detail == str(os.getpid())
