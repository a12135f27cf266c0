import os
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, metrics, small_run


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_trains_outside_the_checkout(origin, tmp_path, corpus):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("hdtrain", "kernels", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=source)
        package = f"git+file://{source}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import hdkernels, hdtrain.config.compose as c; print(hdkernels.__file__, c.CONFIG_DIR)"
    assert run(sys.executable, "-c", where, **outside).count(str(site)) == 2
    run(site / "bin/hdtrain", "train", "+stage=hd4", *small_run("run", corpus, "train.steps=1"), **outside)
    assert len(metrics(tmp_path / "run/hd4")) == 1
