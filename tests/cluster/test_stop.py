import os
import signal
import subprocess
from functools import partial

import pytest

from hdtrain.checkpoint.manifest import damage
from hdtrain.cli import rank
from hdtrain.config.cluster import STOP_FILE
from tests.support.commands import ROOT, hdtrain, metrics, python, small_run, torchrun_command
from tests.support.processes import PATIENCE, Ranks, wait_until
from tests.support.sabotage import BUILD, EXPERT_BIAS, STEP, WRITE, Before, assert_same_run, names, send

SETTINGS = ("+stage=hd2", "train.steps=3", *EXPERT_BIAS)
AS_ON_CUDA = ("train.precision=bf16", "parallel.overlap=on")


def test_a_slurm_rank_can_catch_a_signal_before_it_imports_torch():
    python("-c", "import sys, hdtrain.cli.rank; assert 'torch' not in sys.modules")


@pytest.mark.parametrize("sweep", [[], ["--multirun", "train.seed=1,2"]])
def test_the_first_rank_marks_a_finished_run_and_not_a_stopped_one(sweep, tmp_path, corpus, monkeypatch):
    stop, done = tmp_path / "stop", tmp_path / "done"
    slurm = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}
    set_by_it = dict.fromkeys(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), "")
    for name, value in (slurm | set_by_it | {STOP_FILE: str(stop), rank.DONE_FILE: str(done)}).items():
        monkeypatch.setenv(name, value)
    command = [*small_run(tmp_path / "run", corpus, "+stage=hd1", "train.steps=1"), *sweep]
    handler = signal.getsignal(signal.SIGUSR1)
    try:
        stop.touch()
        assert rank.main(command) == 0 and not done.exists()
        stop.unlink()
        assert rank.main(command) == 0 and done.exists()
    finally:
        signal.signal(signal.SIGUSR1, handler)


def test_signals_to_one_rank_stop_both_and_the_run_goes_on_bitwise(tmp_path, corpus):
    def run(name, *hooks):
        arguments = small_run(tmp_path / name, corpus, *SETTINGS, *AS_ON_CUDA, "parallel.ep=2")
        return Ranks(2, arguments, tmp_path / "log", hooks).succeed()

    run("undisturbed")
    for step, number in enumerate((signal.SIGTERM, signal.SIGINT, signal.SIGUSR1), 1):
        again = Before(WRITE, 1, partial(send, signal.SIGTERM, signal.SIGINT))
        said = run("stopped", Before(STEP, 1, partial(send, number, number), rank=step % 2), again)
        assert f"Stopped. The same command goes on from {tmp_path}/stopped/hd1/step_000000{step}." in said
        assert len(metrics(tmp_path / "stopped/hd1")) == step and not (tmp_path / "stopped/hd2").exists()
    assert "hd1: finished" in run("stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("method", "call", "saved", "last_word"),
    [
        (STEP, 2, ["hd1/step_0000002"], "Stopped"),
        (WRITE, 1, ["hd1/step_0000003"], "Stopped"),  # between the stages
        (BUILD, 2, ["hd1/step_0000003", "hd2/step_0000001"], "Stopped"),
        (STEP, 6, ["hd1/step_0000003", "hd2/step_0000003"], "Done"),
    ],
)
def test_the_stop_file(method, call, saved, last_word, tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("HDTRAIN_STOP_FILE", str(tmp_path / "stop"))
    Before(method, call, (tmp_path / "stop").touch)(monkeypatch.setattr)
    handler = signal.getsignal(signal.SIGINT)
    assert last_word in hdtrain("train", *small_run(tmp_path, corpus, *SETTINGS)).err.splitlines()[-1]
    assert sorted(tmp_path.glob("hd*/step_*")) == [tmp_path / name for name in saved]
    assert signal.getsignal(signal.SIGINT) == handler


def test_a_stop_file_that_is_there_at_the_start_is_named(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("HDTRAIN_STOP_FILE", str(tmp_path / "stop"))
    (tmp_path / "stop").touch()
    said = hdtrain("train", *small_run(tmp_path, corpus, *SETTINGS)).err
    assert f"once {tmp_path / 'stop'} is removed" in said and not list(tmp_path.glob("hd*"))


def test_ctrl_c_before_training_simply_stops(tmp_path, corpus):
    interrupt = Before(BUILD, 1, partial(send, signal.SIGINT))
    ranks = Ranks(1, small_run(tmp_path, corpus, *SETTINGS), tmp_path / "log", [interrupt])
    assert ranks.wait() == [130] and "Traceback" not in ranks.err


SLOW_SAVE = """
import sys
from functools import partial
from hdtrain.cli.main import main
from tests.support.sabotage import WRITE, Before, stall
Before(WRITE, 1, partial(stall, seconds=int(sys.argv[1])))()
sys.exit(main(["train", *sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    "seconds", [pytest.param(1, marks=pytest.mark.long), pytest.param(33, marks=pytest.mark.exhaustive)]
)
def test_a_save_survives_term_to_torchrun_even_beyond_its_default_patience(seconds, tmp_path, corpus):
    (tmp_path / "slow.py").write_text(SLOW_SAVE)
    run = small_run(tmp_path, corpus, *SETTINGS, "train.steps=100000")
    command = torchrun_command(1, "--shutdown-timeout=600", tmp_path / "slow.py", str(seconds), *run)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    lines = tmp_path / "hd1/metrics.jsonl"
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until(lambda: launcher.poll() is not None or (lines.exists() and lines.stat().st_size))
        finally:
            launcher.terminate()
        said = launcher.communicate(timeout=PATIENCE)[1]
    assert "--shutdown-timeout" in said and "Stopped. The same command goes on" in said, said
    (name,) = names(tmp_path / "hd1")
    assert int(name.removeprefix("step_")) == len(metrics(tmp_path / "hd1")) and damage(tmp_path / "hd1" / name) is None
