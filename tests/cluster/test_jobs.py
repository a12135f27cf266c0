"""The jobs' mechanics on a real Slurm, with a stub for the trainer."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from hdtrain.cluster import slurm
from tests.cluster.slurm_queue import attempts, wait_for
from tests.support.commands import ROOT, hdtrain, refusal

AWKWARD = "a b 'c' \"d\" $HOME $(touch made) `touch made` %j %% é; #\n#SBATCH --nodes=9\r\n*"
DONE, REQUEUED, CANCELLED = ("COMPLETED", 0), ("COMPLETED", 1), ("CANCELLED", 0)


class Stub:
    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch = folder, monkeypatch
        python = folder / "stub"
        script = Path(__file__).with_name("stub.py")
        python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(script)])} "$@"\n')
        python.chmod(0o755)
        monkeypatch.setenv("STAND_IN", str(folder))
        self._arguments = ["+stage=hd2", "cluster=cpu", "cluster.nodes=2", f"cluster.python={python}", "run.dir=run"]

    def run(self, plan=""):
        self._monkeypatch.setenv("STAND_IN_PLAN", plan)
        return self._arguments

    def notes(self, name):
        return [json.loads(path.read_text()) for path in sorted(self._folder.glob(f"{name}-*.json"))]

    def wait(self, name):
        wait_for(lambda: len(self.notes(name)) == 2)
        return self.notes(name)


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    return Stub(tmp_path, monkeypatch)


def test_each_stage_gets_its_own_nodes_and_each_rank_its_place(queue, ranks, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "abrupt")
    monkeypatch.setenv("SLURM_JOB_ID", "999")  # as in an interactive allocation, whose shape must not leak
    monkeypatch.setenv("SLURM_NTASKS", "1")
    asked = ["cluster.gpus_per_node=2", "stages.hd1.cluster.nodes=1", "cluster.partition=main", "cluster.account=lab"]
    jobs = queue.submit(*ranks.run(), *asked, "cluster.setup=['export STAND_IN_SETUP=yes']")

    assert queue.outcome(*jobs) == [DONE, DONE]
    assert [queue.field(jobs[1], name) for name in ("Partition", "Account", "TimeLimit")] == ["main", "lab", "1:00:00"]
    assert [note["WORLD_SIZE"] for note in ranks.notes("hd1-0-started")] == ["2", "2"]
    notes = ranks.notes("hd2-0-started")
    places = [" ".join(note[name] for name in ("RANK", "LOCAL_RANK", "SLURMD_NODENAME")) for note in notes]
    assert places == ["0 0 node1", "1 1 node1", "2 0 node2", "3 1 node2"]
    names = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "STAND_IN_SETUP")
    assert {tuple(note[name] for name in names) for note in notes} == {("4", "2", "0,1", "127.0.0.1", "yes")}
    assert sorted(os.listdir("run/slurm")) == ["attempts.tsv", "hd1.log", "hd1.sbatch", "hd2.log", "hd2.sbatch"]


@pytest.mark.parametrize("text", [AWKWARD, AWKWARD + "\\n\\"], ids=["percent", "backslash"])
def test_paths_and_overrides_stay_text(queue, ranks, tmp_path, monkeypatch, text):
    folder = tmp_path / text
    folder.mkdir()
    monkeypatch.chdir(folder)
    typed = [*ranks.run(), "+stage=hd1", f"run.dir={text}"]
    [job] = queue.submit(*typed)

    assert queue.outcome(job) == [DONE]
    for note in ranks.wait("hd1-0-started"):
        assert (note["arguments"], note["cwd"]) == (["-P", "-m", "hdtrain.cli.rank", *typed], str(folder))
    assert "has finished its stage" in (folder / text / "slurm/hd1.log").read_text()
    assert not list(tmp_path.rglob("made"))


def test_the_plain_script_starts_the_ranks_and_reads_its_retries(queue, ranks, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\n[ "$2" = -c ] && exec {shlex.quote(sys.executable)} "$@"\nexec ./stub "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_PLAN", "crash")
    sbatch = ["sbatch", "--parsable", "--gres=none", "--ntasks-per-node=2", "--cpus-per-task=1"]
    jobs = [
        queue.call(*sbatch, ROOT / "launch/train.sbatch", stage, "cluster.retries=0")
        for stage in ("+stage=hd1", "+stage=hd2")
    ]

    assert queue.outcome(*jobs) == [("FAILED", 0), DONE]
    assert "\terror\t1\t" in Path(f"slurm-{jobs[0]}.attempts.tsv").read_text()
    assert [note["RANK"] for note in ranks.notes("hd2-0-started")] == ["0", "1"]


@pytest.mark.long
def test_a_job_saves_and_requeues_before_its_time_limit(queue, ranks):
    jobs = queue.submit(*ranks.run("train:1"), "cluster.stop_seconds=600")
    ranks.wait("hd1-0-started")
    queue.call("scontrol", "update", f"job={jobs[0]}", "TimeLimit=10")
    ranks.wait("hd1-0-saved")
    wait_for(lambda: queue.field(jobs[0], "State") == "PENDING")
    assert not ranks.notes("hd2-0-started")
    queue.call("scontrol", "update", f"job={jobs[0]}", "TimeLimit=60")

    assert queue.outcome(*jobs) == [REQUEUED, DONE]
    assert not any(note["stop_file"] for note in ranks.wait("hd1-1-started"))
    log = Path("run/slurm/hd1.log").read_text()
    assert "attempt 1." in log and "attempt 2." in log


@pytest.mark.parametrize(
    "seconds", [pytest.param(2, marks=pytest.mark.long), pytest.param(35, marks=pytest.mark.exhaustive)]
)
def test_a_preempted_job_saves_even_beyond_the_30_seconds_that_torchrun_would_allow(queue, ranks, seconds):
    jobs = queue.submit(*ranks.run(f"train:{seconds}"))
    ranks.wait("hd1-0-started")
    urgent = queue.preempt()

    assert queue.outcome(urgent, *jobs) == [DONE, REQUEUED, DONE]
    assert len(ranks.notes("hd1-0-saved")) == 2


@pytest.mark.long
def test_preemption_while_loading_is_no_failure_but_a_later_crash_is(queue, ranks):
    jobs = queue.submit(*ranks.run("load crash"), "cluster.retries=0")
    ranks.wait("hd1-0-started")
    queue.preempt()

    assert queue.outcome(*jobs) == [("FAILED", 1), CANCELLED]
    assert "has used up cluster.retries=0" in Path("run/slurm/hd1.log").read_text()
    assert attempts("outcome", "ranks") == ["preempted -", "error 1"]


@pytest.mark.parametrize(
    ("partition", "plan"),
    [
        pytest.param("abrupt", "train:1", marks=pytest.mark.long),
        pytest.param("hasty", "train:900", marks=pytest.mark.exhaustive),
    ],
)
def test_preemption_with_no_grace_or_too_little_requeues(queue, ranks, partition, plan):
    jobs = queue.submit(*ranks.run(plan), f"cluster.partition={partition}")
    ranks.wait("hd1-0-started")
    queue.preempt()

    assert queue.outcome(*jobs) == [REQUEUED, DONE]


@pytest.mark.long
def test_a_stop_that_the_script_never_heard_of_is_no_success(queue, ranks):
    jobs = queue.submit(*ranks.run("train:0"))
    ranks.wait("hd1-0-started")
    queue.call("scancel", "--signal=TERM", jobs[0])  # to the ranks alone

    assert queue.outcome(*jobs) == [REQUEUED, DONE]


@pytest.mark.parametrize(
    ("options", "state"), [([], "CANCELLED"), (["--batch", "--signal=TERM"], "FAILED")], ids=["plain", "gentle"]
)
def test_scancel_saves_and_ends_the_chain(queue, ranks, options, state):
    jobs = queue.submit(*ranks.run("train:2"))
    ranks.wait("hd1-0-started")
    queue.call("scancel", *options, jobs[0])

    assert queue.outcome(*jobs) == [(state, 0), CANCELLED]
    assert len(ranks.notes("hd1-0-saved")) == 2


def test_a_failed_save_does_not_requeue_for_ever(queue, ranks):
    jobs = queue.submit(*ranks.run("full-disk"))
    ranks.wait("hd1-0-started")
    queue.call("scancel", "--batch", "--signal=USR1", jobs[0])

    assert queue.outcome(*jobs) == [("FAILED", 0), CANCELLED]
    assert attempts("outcome", "cause") == ["mistake Make room."]


@pytest.mark.long
def test_a_failed_job_tries_again_and_all_stages_leave_out_a_host_that_fails_twice(queue, ranks):
    asked = ["cluster.retries=1", "cluster.partition=wide", "stages.hd2.cluster.nodes=1"]
    asked += [
        "stages.hd2.cluster.sbatch_options=['--exclude=node1']",
        "+stage=hd4",
        "stages.hd4.cluster.partition=main",
    ]
    jobs = queue.submit(*ranks.run("freeze save-and-die"), *asked)

    assert queue.outcome(*jobs) == [("COMPLETED", 2), DONE, DONE]
    assert attempts("nodes", "outcome", "ranks", "hosts") == [
        *("node[1-2] node 1 node2", "node[1-2] signal 1 node2", "node[1,3] finished - -"),
        *("node3 finished - -", "node[1-2] finished - -"),  # the last has no other nodes to take
    ]
    log = Path("run/slurm/hd1.log").read_text()
    assert "failed in rank 1 on node2, in attempt 2 (signal): It died of signal 9" in log
    assert f"leaves node1,node2 out of job {jobs[1]}" in log and f"keeps node2 for job {jobs[2]}" in log


@pytest.mark.exhaustive
@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_node_that_slurm_loses_counts_as_a_failure(queue, ranks, node):
    jobs = queue.submit(*ranks.run("load"), "cluster.partition=wide", "cluster.retries=0")
    ranks.wait("hd1-0-started")
    queue.call("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    try:
        assert queue.outcome(*jobs) == [("FAILED", 1), CANCELLED]
    finally:
        queue.call("scontrol", "update", f"nodename={node}", "state=resume")
        wait_for(lambda: queue.call("sinfo", "--noheader", "--partition=wide", "--format=%D:%t") == "3:idle")
    assert attempts("outcome", "ranks", "hosts") == [f"node {int(node[-1]) - 1} {node}"]


@pytest.mark.exhaustive
def test_attempts_that_died_with_their_script_are_recorded_by_the_next(queue, ranks):
    [job] = queue.submit(*ranks.run(), "+stage=hd1", "cluster.partition=wide", "cluster.sbatch_options=[--hold]")
    for number in (1, 2):
        (folder := Path(f"run/slurm/.job-{job}-{number}")).mkdir()
        for name, text in {"job": f"{number} node[1-2]", "rank.0": "node1", "rank.1": "node2"}.items():
            (folder / name).write_text(text + "\n")
    (folder / "answered.1").touch()
    queue.call("scontrol", "release", job)

    assert queue.outcome(job) == [REQUEUED]
    assert attempts("nodes", "outcome", "hosts") == [
        *("node[1-2] node node1", "node[1-2] node node1", "node[1-2] moved -", "node[2-3] finished -")
    ]


@pytest.mark.exhaustive
def test_ranks_that_hang_at_the_time_limit_do_not_end_the_chain(queue, ranks):
    jobs = queue.submit(*ranks.run("load"))
    ranks.wait("hd1-0-started")
    queue.call("scontrol", "update", f"job={jobs[0]}", "TimeLimit=1")
    wait_for(lambda: queue.field(jobs[0], "State") != "RUNNING")
    queue.call("scontrol", "update", f"job={jobs[0]}", "TimeLimit=60")

    assert queue.outcome(*jobs) == [REQUEUED, DONE]
    assert attempts("outcome") == ["hang", "finished", "finished"]


def test_a_run_is_queued_once(queue, ranks, monkeypatch):
    held = [*ranks.run(), "cluster.sbatch_options=[--hold]"]
    jobs = queue.submit(*held)
    assert queue.field(jobs[0], "Reason").startswith("JobHeld")
    Path("link").symlink_to("run")
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_STATES", "running")
        assert refusal("submit", *held, "run.dir=link").endswith(f"scancel {jobs[0]} {jobs[1]}")

    # As if the first had arrived just after the second looked.
    looks = [slurm.queued_jobs, dict]
    monkeypatch.setattr(slurm, "queued_jobs", lambda: looks.pop()())
    assert "already has jobs" in refusal("submit", *held)
    assert queue.live() == jobs


def test_a_refused_or_interrupted_submission_leaves_nothing(queue, ranks, monkeypatch):
    message = refusal("submit", *ranks.run(), "stages.hd2.cluster.partition=absent")
    assert message.startswith("hd2: ") and "absent" in message
    assert not queue.live()

    monkeypatch.setattr(Path, "write_bytes", lambda *arguments, **options: signal.raise_signal(signal.SIGINT))
    assert hdtrain("submit", *ranks.run(), check=False).status == 130
    assert not queue.live() and not ranks.notes("hd1-0-started")


def test_a_sweep_submits_only_the_runs_that_are_not_queued(queue, ranks):
    sweep = ["--multirun", *ranks.run(), "cluster.sbatch_options=['--begin=now+1hour']"]
    first = queue.submit(*sweep, "train.seed=1,2")
    more = queue.submit(*sweep, "train.seed=1,2,3")

    assert queue.live() == first + more and (len(first), len(more)) == (4, 2)
    assert [queue.field(job, "Dependency").partition("(")[0] for job in first] == [
        *("", f"afterok:{first[0]}", "", f"afterok:{first[2]}")
    ]
    assert not any(queue.field(job, "Reason").startswith("JobHeld") for job in first)
    assert "train.seed=3" in queue.field(more[0], "Name")
