"""The real vLLM, as .ci/vllm installs and confines it."""

import os
import subprocess

import pytest

from tests.support.commands import ROOT

VLLM = ROOT / ".ci" / "vllm"


def require_vllm():
    if not (ROOT / ".venv-vllm").exists():
        give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        give_up("needs `.ci/vllm install`")


def beside_vllm(*command, **environment):
    """Its output. `python` and `vllm` are those of vLLM's environment."""
    require_vllm()
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run([VLLM, "run", *command], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout
