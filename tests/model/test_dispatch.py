"""Dispatch on real ranks, against its definition in float64. tests/parallel has it inside whole models."""

import pytest

from hdtrain.config.compose import compose
from hdtrain.partition.dispatch import chunk_count
from tests.model.dispatch_ranks import CASES, RANKS
from tests.support.cases import assert_passed
from tests.support.commands import Outcome
from tests.support.processes import run_module


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dispatch")
    return folder, Outcome(0, "", run_module(RANKS, "tests.model.dispatch_ranks", folder, check=False))


@pytest.mark.parametrize("case", CASES)
def test_sums_gradients_and_messages(case, launched):
    assert_passed(case, *launched)


@pytest.mark.parametrize(
    ("preset", "rows", "ep", "fp8", "chunks"),
    [
        ("qwen3-30b-a3b", 16384, 8, False, 3),
        ("qwen3-30b-a3b", 16384, 8, True, 1),
        ("qwen3-30b-a3b", 4096, 8, False, 1),  # the host would be behind
        ("qwen3-30b-a3b", 16384, 2, False, 2),  # an expert has 2,048 rows
        ("tiny-moe", 1, 2, False, 1),
    ],
)
def test_chunks_stay_large(preset, rows, ep, fp8, chunks):
    assert chunk_count(rows, compose([f"model={preset}"]).model, ep, fp8) == chunks
