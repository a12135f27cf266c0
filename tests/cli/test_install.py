import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from tests.support.commands import ROOT, SMALL, metrics, small_run

EXTENSIONS = sorted({*(ROOT / "examples").glob("*.py")} - {ROOT / "examples/grpo.py"})  # that one has its own test


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(origin, tmp_path, subdirectory=""):
    """From a copy of the checkout, which is then removed."""
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("hdtrain", "kernels", "configs", "vllm-plugin"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source / subdirectory)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=source)
        package = f"git+file://{source}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(source)
    return site


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_plugin_is_whole_and_needs_nothing_of_hdtrain(origin, tmp_path):
    site, source = install(origin, tmp_path, "vllm-plugin"), ROOT / "vllm-plugin"
    for file in source.rglob("*.py"):
        assert (site / file.relative_to(source)).read_text() == file.read_text()
        assert not re.search(r"(?m)^\s*(from|import) (hdtrain|hdkernels|megatron)\b", file.read_text())
    (distribution,) = distributions(path=[str(site)])
    assert [(each.group, each.value) for each in distribution.entry_points] == [
        ("vllm.general_plugins", "hdtrain_vllm:register")
    ]


@pytest.mark.long
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(origin, tmp_path, corpus):
    site = install(origin, tmp_path)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import hdkernels, hdtrain.config.compose as c; print(hdkernels.__file__, c.CONFIG_DIR)"
    assert run(sys.executable, "-c", where, **outside).count(str(site)) == 2
    run(site / "bin/hdtrain", "train", "+stage=hd4", *small_run("run", corpus, "train.steps=1"), **outside)
    assert len(metrics(tmp_path / "run/hd4")) == 1
    for example in EXTENSIONS if origin == "wheel" else ():
        keys = "+stage=hd2", *SMALL, "train.steps=2", f"run.dir={example.stem}"
        assert "hd2/step_0000002" in run(sys.executable, shutil.copy(example, tmp_path), *keys, **outside)
