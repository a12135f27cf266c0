from functools import cache

import pytest

from tests.post_training.support import save_export


@pytest.fixture(scope="session")
def export_of(tmp_path_factory):
    return cache(lambda kind: save_export(tmp_path_factory.mktemp("export") / "model", kind))


@pytest.fixture(autouse=True)
def modules_out_of_the_users_cache(tmp_path_factory, monkeypatch):
    folder = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
    monkeypatch.setenv("HF_MODULES_CACHE", folder)
