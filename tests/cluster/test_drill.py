"""All that may befall a long run, on a real Slurm and a real S3 server, with nobody to help."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.slurm_queue import Queue, attempts, wait_for
from tests.support.commands import ROOT, hdtrain, small_run
from tests.support.sabotage import assert_same_run
from tests.support.store import Bucket, client_environment, serving

MISHAPS = """
import os, signal, time
import hdtrain

class Mishaps(hdtrain.Callback):
    every_rank = True

    def on_step(self, metrics):
        if (os.environ["RANK"], os.environ.get("SLURM_RESTART_COUNT", "0"), metrics["step"]) == ("1", "0", 3):
            os.kill(os.getpid(), signal.SIGKILL) if self.stage.config.stage.name == "hd1" else time.sleep(900)
"""
SETTINGS = [
    *("+stage=hd2", "train.steps=4", "checkpoint.every=1", "parallel.timeout_minutes=0.4"),
    *("cluster=cpu", "cluster.nodes=2", "cluster.partition=wide"),
]


def drill(bucket, corpus):
    queue, lines = Queue(), corpus.read_text().splitlines(keepends=True)
    for part in range(4):
        bucket.write(f"text/{part}.jsonl", "".join(lines[part * len(lines) // 4 : (part + 1) * len(lines) // 4]))
    prepare = ["prepare", f"{bucket.url}/text", "--tokenizer=bytes", "--output=data/web", "--submit=2", "cluster=cpu"]
    hdtrain(*prepare)
    wait_for(lambda: not queue.live())
    assert "Every shard is finished" in hdtrain(*prepare).err

    Path("mishaps.py").write_text(MISHAPS)
    mirrored = [f"checkpoint.mirror={bucket.url}/run", "train.callbacks=[mishaps.py:Mishaps]"]
    submission = small_run("run", "data/web", *SETTINGS, *mirrored)
    jobs = queue.submit(*submission)
    undisturbed = queue.submit(*small_run("undisturbed", corpus, *SETTINGS))  # from one file on the disk
    assert queue.outcome(*jobs, *undisturbed) == 2 * [("COMPLETED", 1)] + 2 * [("COMPLETED", 0)]
    assert attempts("nodes", "outcome", "ranks", "hosts") == [
        *("node[1-2] signal 1 node2", "node[1-2] finished - -", "node[1-2] hang 1 node2", "node[1,3] finished - -")
    ]
    assert "It stands still in on_step" in Path("run/slurm/hd2.log").read_text()
    assert_same_run(Path("run"), Path("undisturbed"))

    shutil.rmtree("run")
    assert "nothing to submit" in hdtrain("submit", *submission).err
    assert_same_run(Path("run"), Path("undisturbed"))


@pytest.mark.long
@pytest.mark.usefixtures("queue", "minio")
def test_a_chain_from_a_bucket_outlives_a_kill_a_hang_and_the_loss_of_its_folder(corpus):
    """The store must lie in the cluster's network, and so must this test's clients."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run(
        ["in-cluster", sys.executable, "-m", __name__, corpus], env=os.environ | {"PYTHONPATH": paths}, check=True
    )


if __name__ == "__main__":
    with serving(Path("store").absolute()) as port:
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(client_environment(port))
        drill(Bucket.create(port), Path(sys.argv[1]))
