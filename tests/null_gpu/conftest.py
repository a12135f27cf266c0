import os
import sys
from pathlib import Path

import pytest

from tests.null_gpu import build, environment
from tests.null_gpu.program import Shell


@pytest.fixture(scope="session")
def null_shell(tmp_path_factory):
    if reason := build.unsupported_reason():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return Shell(Path(sys.executable).parent, os.environ | environment(tmp_path_factory.mktemp("null-gpu")))
