import os
import time

import pytest
import torch

from hdtrain.doctor import isolation
from hdtrain.doctor.finding import Finding
from hdtrain.doctor.isolation import CheckRunner

pytestmark = pytest.mark.long


def process_id(*unused):
    return [Finding("a check", 0, 1, str(os.getpid()))]


def raises():
    raise RuntimeError("an illegal memory access")


def test_a_check_that_crashes_raises_or_hangs_is_a_finding_and_the_next_gets_a_new_process(monkeypatch):
    with CheckRunner(torch.device("cpu")) as runner:
        (first,), (second,) = (runner.run("a check", process_id, at) for at in (0, 1))
        assert first.detail == second.detail != str(os.getpid())
        assert str(*runner.run("it", raises)) == "it: RuntimeError: an illegal memory access"
        assert runner.run("a check", process_id, 2)[0].detail != first.detail
        with monkeypatch.context() as patch:
            patch.setattr(isolation, "PATIENCE_SECONDS", 0.1)
            assert "did not end within" in str(*runner.run("it", time.sleep, 600))
        assert str(*runner.run("it", os.abort)) == "it: it ended its process (Aborted)"


def test_checks_run_here_if_no_second_process_can_use_the_device():
    with CheckRunner(torch.device("cuda", 7)) as runner:
        assert runner.run("a check", process_id)[0].detail == str(os.getpid())
