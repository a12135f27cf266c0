"""What `hdtrain submit` checks and writes. None of it needs Slurm."""

import json
import os
import random
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from hdtrain.cluster.job import shell_word
from hdtrain.config.compose import options
from hdtrain.run.chain import resolve_chain
from tests.support.commands import ROOT, hdtrain, refusal, small_run


@pytest.fixture(autouse=True)
def work_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scripts(*arguments):
    return re.split(r"^(?=#!/bin/bash$)", hdtrain("submit", "--dry-run", *arguments).out, flags=re.MULTILINE)[1:]


def directives(script):
    return [word for line in re.findall(r"^#SBATCH (.*)", script, re.MULTILINE) for word in shlex.split(line)]


def words(command):
    """As bash reads them."""
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    return [os.fsdecode(word) for word in printed.split(b"\0")[:-1]]


def command_of(script):
    return words(script.rpartition("\nrun_ranks ")[2])


def overrides_of(script):
    command = command_of(script)
    return command[command.index("hdtrain.cli.rank") + 1 :]


def test_each_job_trains_its_stage_as_one_run_would():
    typed = ["stage=hd4", "stage.streams=6", "stage.tokens=777", "stages.hd6.optim.lr=0.5", "stages.hd2.parallel.tp=2"]
    typed += ["cluster=cpu", "stages.hd2.cluster.nodes=2", "stages.hd6.cluster.nodes=4"]
    written = scripts(*typed)

    assert [re.search(r"--nodes=(\d+)", script)[1] for script in written] == ["1", "2", "4"]
    for script, expected in zip(written, resolve_chain(typed).stages, strict=True):
        alone = resolve_chain(overrides_of(script)).stages[-1]
        assert replace(alone, run=expected.run) == expected
    assert not os.listdir()


def test_finished_stages_get_no_job(corpus):
    run = small_run("run", corpus, "train.steps=1")
    hdtrain("train", "+stage=hd1", *run)

    jobs = map(overrides_of, scripts("+stage=hd4", "cluster=cpu", *run))
    assert [resolve_chain(overrides).stages[-1].stage.name for overrides in jobs] == ["hd2", "hd4"]
    assert not scripts("+stage=hd1", "cluster=cpu", *run)


def test_the_cluster_file_of_the_manual():
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/slurm.md").read_text(), re.DOTALL)
    Path("my-configs/cluster").mkdir(parents=True)
    Path("my-configs/cluster/ours.yaml").write_text(text)
    [script] = scripts("+stage=hd1", "cluster=ours", "--config-dir", "my-configs", "cluster.gpu_type=h100")

    asked = {"--partition=batch", "--account=my-project", "--qos=normal", "--time=04:00:00", "--exclusive"}
    assert asked | {"--gres=gpu:h100:8", "--ntasks-per-node=8"} <= set(directives(script))
    assert "\nmodule load cuda\n" in script
    assert command_of(script)[-1] == f"--config-dir={Path.cwd() / 'my-configs'}"


def test_containers_see_the_run_at_the_same_paths():
    asked = ["+stage=hd1", "run.dir=/runs/a b", "cluster.container.image=/my image"]
    asked += ["cluster.container.mounts=[/data,/scratch/hub:/hub:ro]"]
    mounts = [f"{Path.cwd()}:{Path.cwd()}", "/runs/a b:/runs/a b", "/data:/data", "/scratch/hub:/hub:ro"]

    assert command_of(*scripts("cluster=pyxis", *asked))[:4] == [
        *("--container-image=/my image", f"--container-mounts={','.join(mounts)}"),
        *(f"--container-workdir={Path.cwd()}", "python"),
    ]
    assert command_of(*scripts("cluster=apptainer", *asked))[:11] == [
        *("apptainer", "exec", "--no-eval", "--nv", f"--pwd={Path.cwd()}"),
        *(f"--bind={mount}" for mount in mounts),
        *("/my image", "python"),
    ]


def test_any_text_is_one_word_on_one_line():
    generator, alphabet = random.Random(0), "a 1'\"\\$`!#%*~(){};&|\n\r\t\x01é中\u2028\udcff"
    texts = ["".join(generator.choices(alphabet, k=generator.randrange(8))) for _ in range(500)]
    command = " ".join(map(shell_word, texts))

    assert command.isprintable() and words(command) == texts


def test_the_scripts_pass_shellcheck(shellcheck, tmp_path):
    for name in options("cluster"):
        image = ["cluster.container.image=x"] if name in ("pyxis", "apptainer") else []
        [script] = scripts("+stage=hd1", f"cluster={name}", "run.dir=it's $HOME `x`", *image)
        (tmp_path / f"{name}.sbatch").write_text(script)
    shellcheck(*tmp_path.iterdir(), "launch/train.sbatch", "hdtrain/cluster/job.sh", ".ci/slurm")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("cluster.gpus_per_node=null", "Say which nodes to ask for"),
        ("cluster.ranks_per_node=16", "each rank needs a GPU"),
        ("stages.hd2.cluster.nodes=3", "hd2: This layout cannot work"),
        ("data.train=absent.jsonl", "absent.jsonl"),
        ("train.precision=fp32", "Use bf16"),
        ("cluster.time=00:10:00", "leaves no time to train"),
        ("cluster.stop_seconds=70000", "at most 65535"),
        ("cluster.sbatch_options=['-N 2']", "long form"),
        ("cluster.sbatch_options=['--job=mine']", "cannot have --job-name"),
        ("cluster.container.image=x", "set cluster.container.runtime"),
        ("cluster=pyxis", "set cluster.container.image"),
        ("cluster=pyxis|cluster.container.image=x|run.dir=a,b", "cannot be mounted"),
    ],
)
def test_mistakes_are_refused_before_anything_is_queued(mistake, message):
    assert message in refusal("submit", "--dry-run", "+stage=hd2", "cluster=gpu", *mistake.split("|"))


def test_a_time_without_quotes_is_no_number_and_a_number_is_refused():
    Path("cluster").mkdir()
    command = "submit", "--dry-run", "--config-dir=.", "+stage=hd1", "cluster=ours"
    Path("cluster/ours.yaml").write_text("gpus_per_node: 8\ntime: 4:00:00\n")
    assert "--time=4:00:00" in hdtrain(*command).out
    Path("cluster/ours.yaml").write_text("gpus_per_node: 8\ntime: 240\n")
    assert "Write [DAYS-]HH:MM:SS" in refusal(*command)


def test_without_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")

    assert "--dry-run" in refusal("submit", "+stage=hd1", "cluster=cpu")
    assert not os.listdir()


def test_a_layout_that_will_not_fit_gets_a_warning_or_a_refusal():
    run = (
        "submit",
        "--dry-run",
        "+stage=hd1",
        "cluster=gpu",
        "model=qwen3-30b-a3b",
        "train.global_batch=64",
        "data=python",
    )
    warned = hdtrain(*run)
    assert "hd1 will not fit, by the planner" in warned.err and "#SBATCH" in warned.out
    assert "hd1 will not fit" in refusal(*run, "--strict")
    assert "will not fit" not in hdtrain(*run, "--strict", "cluster.gpu_memory=1000").err


def test_each_stage_can_take_the_planners_layout(corpus):
    run = "+stage=hd4", "model=qwen3-8b", "data.seq_len=8192", "train.global_batch=64", f"data.train={corpus}"
    run += "cluster=gpu", "cluster.nodes=1", "parallel.pp=4", "train.recompute=false", "train.steps=1"
    assert "--auto-layout" in refusal("submit", "--dry-run", "--strict", *run)
    jobs = [overrides_of(script) for script in scripts(*run, "--strict", "--auto-layout")]
    assert len(jobs) == 3
    for overrides in jobs:
        planned = json.loads(hdtrain("plan", "--json", *overrides).out)
        assert planned["layout"]["step_seconds"] == planned["recommended"]["step_seconds"]
    assert "No layout of hd1 fits" in refusal("submit", "--dry-run", "--auto-layout", *run, "cluster.gpu_memory=8")
