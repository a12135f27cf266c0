"""What the batch script concludes from its record of attempts. None of it needs Slurm."""

import os
import subprocess

import pytest

from tests.support.commands import ROOT

SCRIPT = """
source "$1"
dead_nodes() { :; }
for line in "${@:3}"; do
    read -r outcome rank host saved cause <<<"$line"
    echo "$saved" >"$attempt/saved"
    write_record "$attempt" "$outcome" "$rank" "$host" "${cause:-of $host}"
done
eval "$2"
"""


def concluded(code, folder, history):
    """Each attempt of `history` is OUTCOME RANK HOST [SAVED [CAUSE]]."""
    command = ["bash", "-c", SCRIPT, "job", ROOT / "hdtrain/cluster/job.sh", code, *filter(None, history.split("; "))]
    environment = os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("history", "failures"),
    [
        ("error 0 a; hang 0 a; node 0 a; signal 0 a", 4),
        ("error 0 a; stopped - -; preempted - -; ended - -; moved - -; error 0 a", 2),
        ("error 0 a; error 0 a; error 0 a step_1", 1),
        ("error 0 a; stopped - - step_1", 0),
        ("error 0 a step_1; error 0 a step_1", 2),  # the same again is no progress
    ],
)
def test_failures_count_from_the_last_progress(history, failures, tmp_path):
    assert int(concluded("failures_and_outcome", tmp_path, history).split()[0]) == failures


@pytest.mark.parametrize(
    ("history", "bad"),
    [
        ("signal 1 a; hang 9 b", ""),
        ("signal 1 a; hang 2 a step_1; hang 2 a", "a"),
        ("node 1 a; node 1 a; node 1 b; node 1 b", "a b"),
        ("mistake 0 a; mistake 0 a; memory 0 a; memory 0 a", ""),
        ("hang 1,9 a,b; hang 1,9 a,b; error - -; error - -", ""),
        ("signal 1 a; signal 1 a; signal 1 b; signal 1 b", ""),  # it follows the rank
        ("error 1 a - bug; error 2 a - bug; error 9 b - bug", ""),  # any rank meets it
        ("signal 1 a step_1; signal 1 a step_2; signal 1 b step_3; signal 1 b step_4", "a b"),
        ("signal 1 a step_1; signal 1 a step_2; signal 1 b step_3; signal 1 b step_4; signal 1 c step_5", ""),
    ],
)
def test_a_host_is_bad_after_two_failures_of_its_own(history, bad, tmp_path):
    assert concluded("bad_hosts", tmp_path, history).split() == bad.split()


@pytest.mark.parametrize(
    ("history", "is_retried"),
    [
        ("error 0 a; hang 0 a; signal 0 a", True),
        ("error 0 a; hang 0 a; signal 0 a; node 0 a", False),
        ("mistake 0 a step_1", False),
        ("memory 0 a", False),
        ("memory 0 a step_1", True),
        ("stopped - - step_1; memory 0 b", True),  # it has fitted before
        ("memory 0 a step_1; memory 0 a; memory 0 a; memory 0 a", False),
    ],
)
def test_what_is_tried_again(history, is_retried, tmp_path):
    assert bool(concluded("give_up_or_retry 0; echo again", tmp_path, history)) == is_retried


@pytest.mark.parametrize(
    ("failure", "notes", "verdict"),
    [
        ("hang\t-\tTimed out.", "arrived.0 answered.0 answered.1", "hang 1 b"),
        ("error\t0\tConnection closed by peer", "answered.0", "node 1 b"),
        ("signal\t0\tIt died of signal 6 (Aborted).", "answered.0", "node 1 b"),  # NCCL's watchdog
        ("signal\t0\tIt died of signal 6 (Aborted).", "answered.0 answered.1", "signal 0 a"),
        ("error\t0\tZeroDivisionError", "answered.0", "error 0 a"),
    ],
)
def test_a_witness_is_not_taken_for_the_culprit(failure, notes, verdict, tmp_path):
    (folder := tmp_path / "it's [a] *.b=c").mkdir()
    leave = f'cd "$attempt"; echo a >rank.0; echo b >rank.1; touch {notes}; echo "{failure}" >failure'
    code = f'{leave}; record_failure "$attempt" error "Not known."; tail -1 "$record" | cut -f6-8'
    assert concluded(code, folder, "").split() == verdict.split()
