import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cluster.slurm_queue import Queue
from tests.support.commands import ROOT

# It ends when pytest closes its input, or dies.
HOLD_OPEN = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def shellcheck():
    if not shutil.which("shellcheck"):
        skip_outside_ci("needs shellcheck: run `.ci/slurm install`")

    def check(*scripts):
        done = subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout

    return check


@pytest.fixture(scope="module")
def cluster():
    """The variables that lead Slurm's commands to a private cluster, and never to a real one."""
    if not shutil.which("slurmctld", path=os.environ["PATH"] + ":/usr/sbin") or os.geteuid() != 0:
        skip_outside_ci("needs Slurm (`.ci/slurm install`), and root to start a private cluster")
    command = [ROOT / ".ci/slurm", "run", sys.executable, "-c", HOLD_OPEN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        line = holder.stdout.readline()
        assert line, "the cluster did not start"
        yield {name: json.loads(line)[name] for name in ("PATH", "SLURM_CONF")}


@pytest.fixture
def queue(cluster, monkeypatch, tmp_path):
    for name, value in (cluster | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    queue = Queue()
    yield queue
    queue.clear()
