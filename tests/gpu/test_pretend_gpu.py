"""hdtrain's CUDA branches, with real values, on the pretend GPU."""

import re

import pytest

from tests.gpu.pretend_cases import CHECKS, FAMILIES, ONE_RANK, TWO_RANKS
from tests.support.cases import assert_passed
from tests.support.commands import python, torchrun

CASES = ("-m", "tests.pretend_gpu", "tests.gpu.pretend_cases")


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("one-rank")
    return folder, python(*CASES, "ONE_RANK", folder, corpus, check=False)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("two-ranks")
    return folder, torchrun(2, *CASES, "TWO_RANKS", folder, corpus, check=False)


@pytest.mark.parametrize("case", ONE_RANK)
def test_one_rank(case, on_one_rank):
    assert_passed(case, *on_one_rank)


@pytest.mark.long
@pytest.mark.parametrize("case", TWO_RANKS)
def test_two_ranks(case, on_two_ranks):
    assert_passed(case, *on_two_ranks)


@pytest.mark.long
def test_the_start_up_check(tmp_path, corpus):
    outcome = python(*CASES, "CHECKS", tmp_path, corpus, check=False)
    for case in CHECKS:
        assert_passed(case, tmp_path, outcome)


@pytest.mark.exhaustive
def test_the_parts_of_other_families(tmp_path, corpus):
    outcome = python(*CASES, "FAMILIES", tmp_path, corpus, check=False)
    for family in FAMILIES:
        assert_passed(family, tmp_path, outcome)


@pytest.mark.long
def test_the_tests_for_a_real_gpu_can_pass():
    """The quick ones, which start no other process."""
    chosen = (
        "-m",
        "gpu",
        "-k",
        "not follow and not doctor and not 256 and not 128 and not 64",
        "-p",
        "no:cacheprovider",
    )
    out = python("-m", "tests.pretend_gpu", "pytest", "tests/gpu/test_on_cuda.py", *chosen).out
    assert int(re.search(r"(\d+) passed", out)[1]) >= 7
