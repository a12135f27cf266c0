import shutil

import pytest


@pytest.fixture
def copy(request, tmp_path, monkeypatch):
    """Of the folder that the test's module names as STORED. The test runs in it."""
    monkeypatch.chdir(shutil.copytree(request.module.STORED, tmp_path / "copy"))
    return tmp_path / "copy"
