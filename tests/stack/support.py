import os
import re
import shutil
import subprocess

from tests.support.commands import ROOT

CACHE = ROOT / ".pytest_cache/d"


def bash(script, cwd, **variables):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=cwd, env=os.environ | variables, **output)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


def assert_consistent(environment):
    """TE's core is a C library for any Python, but its wheel names one version inside, and pip remarks on that."""
    done = subprocess.run([environment / "bin/pip", "check"], capture_output=True, text=True)
    remarks = [
        line for line in done.stdout.splitlines() if not re.match(r"transformer.engine.cu13 \S+ is not supp", line)
    ]
    assert remarks in ([], ["No broken requirements found."]) and done.stdout, done.stdout + done.stderr


def copy_of_the_checkout(folder):
    """What the image's build gets of it."""
    folder.mkdir(parents=True, exist_ok=True)
    for line in (ROOT / "docker/Dockerfile.dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source, target = ROOT / line[1:], folder / line[1:]
            shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
    return folder
