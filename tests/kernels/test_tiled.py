"""The kernel for wide heads, against a dense mask. Its tiles are made to cut through documents."""

import pytest
import torch

from hdkernels import tiled
from hdtrain.doctor.attention import FORMS, check_backend, check_earlier_keys


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled, "TILE", 100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_layer_kind(form, dtype):
    finding = check_backend("tiled", tiled, form, dtype, head_dim=8)
    assert finding.passed, str(finding)


@pytest.mark.parametrize("window", [None, 5])
def test_more_keys_than_queries(window):
    finding = check_earlier_keys("tiled", tiled, window, torch.float32, head_dim=512)
    assert finding.passed, str(finding)
