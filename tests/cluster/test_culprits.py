"""Real ranks name the one that failed, and say whether another attempt could help."""

import ctypes
import errno
import os
import pickle
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from hdtrain import UserError, attempt, hub
from hdtrain.cli import rank
from hdtrain.cluster.supervisor import supervised
from hdtrain.distributed import flight_recorder
from hdtrain.doctor.startup import failed_check
from hdtrain.errors import prefixed
from hdtrain.object_store.failures import StoreError
from hdtrain.run.hangs import Standing, Watch, culprits
from tests.support.commands import small_run
from tests.support.processes import Ranks, wait_until
from tests.support.sabotage import STEP, Before, crash, kill, send, stall

BATCH = "hdtrain.training.stage:Stage._take_batch"
PASSES = "hdtrain.step.trainer:Trainer.step"
FILE = "hdtrain.checkpoint.writer:write_file"
SHORT = "parallel.timeout_minutes=0.15"


def as_a_slurm_task(arguments):
    ranks, own = os.environ["WORLD_SIZE"], os.environ["RANK"]
    os.environ.update(SLURM_PROCID=own, SLURM_LOCALID=own, SLURM_STEP_NUM_TASKS=ranks, SLURM_STEP_NUM_NODES="1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return supervised(partial(rank.main, arguments))


@pytest.fixture
def job(tmp_path, corpus):
    def run(count, hook, *settings):
        """The fields of the ranks' note of failure, and their log."""
        env = {attempt.FOLDER: tmp_path, "SLURMD_NODENAME": "here", rank.DONE_FILE: tmp_path / "done"}
        arguments = small_run(tmp_path / "run", corpus, "+stage=hd1", "train.steps=3", "checkpoint.every=1", *settings)
        ranks = Ranks(count, arguments, tmp_path / "log", [hook], env, as_a_slurm_task)
        statuses, note = ranks.wait(), tmp_path / "failure"
        assert all(statuses) if note.exists() else not any(statuses), ranks.err
        return note.read_text().rstrip().split("\t") if note.exists() else None, ranks.err

    return run


def fail_with(number):
    raise OSError(number, os.strerror(number))


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def case(*values, tier="long"):
    return pytest.param(*values, marks=getattr(pytest.mark, tier))


@pytest.mark.parametrize(
    ("method", "mishap", "kind", "cause"),
    [
        (BATCH, crash, "error", "ZeroDivisionError"),  # which the others raise too
        (FILE, partial(fail_with, errno.ESTALE), "error", "Stale file handle"),
        (FILE, partial(fail_with, errno.ENOSPC), "mistake", "No space left"),
        case(PASSES, run_out_of_memory, "memory", "ran out of GPU memory", tier="exhaustive"),
        case(PASSES, os.abort, "signal", "signal 6 ", tier="exhaustive"),  # as NCCL's watchdog does
        case(PASSES, kill, "signal", "signal 9", tier="exhaustive"),
        case(PASSES, crash, "error", "ZeroDivisionError: the real cause", tier="exhaustive"),
        case(PASSES, partial(ctypes.string_at, 0), "signal", "Segmentation fault", tier="exhaustive"),
    ],
)
def test_the_rank_that_fails_is_named(method, mishap, kind, cause, job, tmp_path):
    note, said = job(2, Before(method, 2, mishap, rank=1))
    assert note[:2] == [kind, "1"] and cause in note[2], said
    if method == FILE:
        assert (tmp_path / "saved").read_text() == "run/hd1/step_0000001\n"


@pytest.mark.parametrize(
    ("count", "hook", "settings", "cause"),
    [
        case(2, Before(PASSES, 2, stall, rank=1), [], "stands still in stall"),
        case(1, Before(STEP, 2, partial(send, signal.SIGSTOP), rank=0), [], "was stopped"),
        case(2, Before(STEP, 2, partial(send, signal.SIGSTOP), rank=1), [], "was stopped", tier="exhaustive"),
        case(1, Before(STEP, 2, stall, rank=0), [], "stands still in stall", tier="exhaustive"),
        case(2, Before(FILE, 2, stall, rank=1), [], "stands still in wait", tier="exhaustive"),
        case(4, Before(PASSES, 2, stall, rank=2), ["parallel.pp=2"], "stands still in stall", tier="exhaustive"),
    ],
)
def test_the_rank_that_hangs_is_named(count, hook, settings, cause, job, tmp_path):
    note, said = job(count, hook, SHORT, *settings)
    assert note[:2] == ["hang", str(hook.rank)] and cause in note[2], said
    assert f"Rank {hook.rank} hangs" in said and 'sabotage.py", line' in said
    if count > 1:
        dump = pickle.loads((tmp_path / "run/flight_recorder/dump1_rank_0").read_bytes())
        assert any("all_reduce" in entry["profiling_name"] for entry in dump["entries"])


@pytest.mark.exhaustive
def test_near_the_time_limit_a_short_standstill_names_the_rank(job, tmp_path):
    note, said = job(2, Before(PASSES, 2, partial(stall, tmp_path / "overdue"), rank=1))
    assert note[:2] == ["hang", "1"], said


def arrive_too_late(note):
    wait_until(note.exists)
    kill()


@pytest.mark.exhaustive
def test_a_rank_that_never_joins_is_left_for_the_script_to_name(job, tmp_path):
    late = Before("hdtrain.run.runner:check_gpus_found", 1, partial(arrive_too_late, tmp_path / "failure"), rank=1)
    note, said = job(2, late, "parallel.timeout_minutes=0.1")
    assert note[:2] == ["hang", "-"] and [path.name for path in tmp_path.glob("arrived.*")] == ["arrived.0"], said


def test_waiting_for_the_threads_that_download_a_model_is_no_hang(tmp_path, monkeypatch):
    watch, verdicts = Watch(), []

    def look_for_hours(*unused):
        for _ in range(3):
            time.sleep(0.05)
            verdicts.append(watch.finds_a_hang(3600))
        return tmp_path

    def in_a_thread(*unused, **options):
        with ThreadPoolExecutor() as pool:
            return pool.submit(look_for_hours).result()

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(os, "fsync", look_for_hours)
    monkeypatch.setattr("huggingface_hub.snapshot_download", in_a_thread)
    for name in (tmp_path.as_uri(), "owner/model"):
        hub.local_folder(name, ["*.json"], tmp_path / "cache", large=True)
    assert verdicts == 6 * [False]
    in_a_thread()
    assert verdicts[-1]


def write_slowly(path):
    with open(path, "wb", buffering=0) as file:
        for _ in range(10):
            file.write(b"more")
            time.sleep(0.7)


@pytest.mark.long
def test_a_save_that_outlasts_the_timeout_is_no_hang(job, tmp_path):
    note, said = job(1, Before(FILE, 1, partial(write_slowly, tmp_path / "slow")), "parallel.timeout_minutes=0.1")
    assert note is None and (tmp_path / "done").exists(), said


def test_on_gpus_the_rank_that_is_behind_in_its_groups_hangs():
    def found(*collectives):
        return culprits([Standing("host", "synchronize", False, each) for each in collectives])

    # Rank 3 holds up 2, which holds up 0, which holds up 1.
    assert found({"a": 6, "c": 4}, {"a": 7}, {"b": 9, "c": 3}, {"b": 8}) == [3]
    assert found({"a": 6}, {"a": 6}) == []


def test_only_what_would_come_again_is_a_mistake():
    def kind(cause):
        with pytest.raises(UserError) as caught, prefixed("data.train"):
            raise UserError("Cannot read it.") from cause
        return attempt.blame_for(caught.value).kind

    causes = [None, OSError(errno.ENOENT, ""), OSError(errno.EIO, ""), ConnectionResetError()]
    assert list(map(kind, causes)) == ["mistake", "mistake", "error", "error"]
    assert [kind(StoreError("It failed.", passing)) for passing in (False, True)] == ["mistake", "error"]
    assert attempt.blame_for(failed_check([], [False, False, True])) == ("error", (2,))
    assert attempt.blame_for(failed_check([], [True, True])).kind == "mistake"


def test_dumps_take_a_new_name_and_a_users_variables_win(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / "flight_recorder").mkdir()
    (tmp_path / "flight_recorder/dump9_rank_3").touch()
    with flight_recorder.dumps_in(tmp_path):
        assert os.environ == {"TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/flight_recorder/dump10_rank_"}
    own = {f"TORCH_NCCL_{name}": "0" for name in ("DEBUG_INFO_TEMP_FILE", "TRACE_BUFFER_SIZE", "DUMP_ON_TIMEOUT")}
    os.environ.update(own)
    flight_recorder.switch_on()
    with flight_recorder.dumps_in(tmp_path):
        assert os.environ == own
