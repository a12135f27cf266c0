"""Looking at the test cluster, and preempting its jobs."""

import csv
import re
import subprocess
import time
from pathlib import Path

from tests.support.commands import hdtrain

PATIENCE = 600  # seconds
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.25)
    return result


def attempts(*columns, run="run"):
    version, *lines = Path(run, "slurm/attempts.tsv").read_text().splitlines()
    assert version == "# version 1"
    rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    return [" ".join(row[column] for column in columns) for row in rows]


class Queue:
    def call(self, *command):
        return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def submit(self, *arguments):
        return [int(number) for number in re.findall(r"^(\d+)\t", hdtrain("submit", *arguments).out, re.MULTILINE)]

    def field(self, job, name):
        return self.call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:500")

    def live(self):
        return sorted(map(int, self.call("squeue", "--noheader", "--format=%A").split()))

    def outcome(self, *jobs):
        """Waits for each job to end. Returns its state, and how often it was requeued."""
        for job in jobs:
            wait_for(lambda job=job: self.field(job, "State") in ENDED)
        return [(self.field(job, "State"), int(self.field(job, "RestartCnt"))) for job in jobs]

    def preempt(self):
        """Queues a job of higher priority that needs both nodes."""
        options = ["--parsable", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
        return int(self.call("sbatch", *options, "--wrap=true"))

    def clear(self):
        if live := self.live():
            self.call("scancel", *live)
        wait_for(lambda: not self.live())
