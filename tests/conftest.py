import gc
import os
import signal

import pytest

from tests.support.store import bucket, hasty, minio, proxy  # noqa: F401

TIERS = ("stack", "null_gpu", "exhaustive", "long", "short")
SLOWEST_FILES = ("layouts", "jobs", "fused", "vllm", "drill", "pretend_gpu", "transformer_engine", "resharding")


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, help="only the tests with this mark; a short test has none of the others")


def tier_of(item):
    return next(filter(item.get_closest_marker, TIERS), "short")


def pytest_collection_modifyitems(config, items):
    if tier := config.option.tier:
        wanted = {item: tier_of(item) == tier for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
        items[:] = filter(wanted.get, items)
    # Workers take whole files in this order, and should not end on a long one.
    places = {f"test_{name}": at for at, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_configure(config):
    # The suite compares in float32, which needs the CPU. So torch is imported only after this.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    gc.set_threshold(50_000)  # at Python's 700, a fifth of importing and compiling is spent on collecting
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `pytest -m gpu`")
    torch.default_generator.manual_seed(0)  # for its fixtures


@pytest.fixture(autouse=True)
def seeded():
    """Else a test's random values would depend on which tests and fixtures ran before it."""
    import torch

    torch.default_generator.manual_seed(1)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Each stage collects garbage, and a walk through all that is imported takes longer than a small stage."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def one_rank():
    from hdtrain.config.schema import ParallelConfig
    from hdtrain.distributed import world

    with world.layout(ParallelConfig()):
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.support.commands import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")
