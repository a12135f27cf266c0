"""The Transformer Engine path as far as a CPU takes it: Megatron's real wrappers, on two ranks, over a stub."""

import json

import pytest

from hdtrain.checkpoint.reader import EXP_AVG
from hdtrain.distributed.versions import VERSION
from hdtrain.stored import open_model
from tests.gpu.two_ranks import FAMILIES, LAYOUTS
from tests.kernels.sources import TRANSFORMER_ENGINES, fetched
from tests.support.commands import metrics, refusal, saved_tensors, small_run, torchrun
from tests.support.models import assert_same_tensors


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, corpus):
    """The folder that `two_ranks.py` fills, with the release of Transformer Engine that goes with this Megatron."""
    folder, release = tmp_path_factory.mktemp("two-ranks"), TRANSFORMER_ENGINES[VERSION > (0, 16)]
    torchrun(2, "-m", "tests.gpu.two_ranks", fetched(release), release.partition("==")[2], folder, corpus)
    return folder


@pytest.fixture(scope="module")
def results(two_ranks):
    return json.loads((two_ranks / "results.json").read_text())


@pytest.mark.long
@pytest.mark.parametrize("case", [*LAYOUTS, *FAMILIES, "bf16", "fp8", "recomputed", "idle rank", "idle rank, fp8"])
def test_loss_gradients_and_update_are_those_without_it(results, case):
    result = results[case]
    step, adam = result["findings"]
    assert step["passed"] and "Transformer Engine" in step["text"], step
    assert adam["passed"], adam
    assert result["fused_accumulations"] and result["rotations"]
    assert bool(result["fp8_products"]) == ("fp8" in case)


@pytest.mark.long
@pytest.mark.parametrize(("case", "chunks"), [("tp2-ep2", 3), ("idle rank, fp8", 1)])
def test_the_check_compares_a_large_models_chunks_with_a_single_one(results, case, chunks):
    sent = results[case]["chunks"]
    assert (sent[0], sent[-1]) == (1, chunks)


@pytest.mark.long
def test_a_wrong_kernel_is_found_even_at_the_limit_of_fp8(results):
    assert not results["broken"]["findings"][0]["passed"]


@pytest.mark.long
@pytest.mark.parametrize("section", [None, EXP_AVG])
def test_checkpoints_pass_between_runs_with_and_without_it(two_ranks, section):
    first, second = (saved_tensors(two_ranks / name / "hd2", section) for name in ("on-off", "off-on"))
    assert_same_tensors(first, second, 1e-3)


@pytest.mark.long
def test_an_fp8_run_saves_bf16_and_has_nearly_the_same_loss(two_ranks):
    assert open_model(str(two_ranks / "fp8" / "hd2")).precision == "bf16"
    losses = [[line["loss"] for line in metrics(two_ranks / name / "hd2")] for name in ("fp8", "on-off")]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.attention=flash2"], "train.attention is flash2, but it needs a CUDA device. Choose from: auto, torch"),
        (["train.transformer_engine=on"], "is on, but Transformer Engine needs a CUDA device"),
        (["train.precision=fp8"], "fp8, which runs on Transformer Engine, but Transformer Engine needs a CUDA"),
        (["train.precision=fp8", "train.transformer_engine=off"], "but train.transformer_engine is off"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_written(tmp_path, corpus, overrides, message):
    assert message in refusal("train", "+stage=hd2", *small_run(tmp_path / "run", corpus, *overrides))
    assert not (tmp_path / "run").exists()


def test_fp8_refuses_a_width_that_it_cannot_multiply(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("hdtrain.distributed.libraries.fp8_unsupported_reason", lambda: None)
    run = small_run(tmp_path, corpus, "train.precision=fp8", "model.moe.hidden=24")
    assert "model.moe.hidden (24) must be a multiple of 16" in refusal("train", "+stage=hd1", *run)
