import re

from hdtrain.bench.baseline import Baseline
from hdtrain.config.compose import compose
from hdtrain.method.tensors import parameter_count
from tests.support.commands import hdtrain, refusal

TINY = ("model.layers=8", "model.hidden=16", "model.head_dim=8", "model.moe.hidden=8", "model.vocab=64")


def test_one_run_reports_every_case(tmp_path):
    out = hdtrain("bench", *TINY, "data.seq_len=64", "--rounds=1", "--streams=2", f"--plot={tmp_path}/cost.png").out
    assert re.findall(r"^\| ([A-Za-z ]+) \| (\d) \|", out, re.MULTILINE) == [
        *(("hdtrain", n) for n in "124"),
        *(("without the skip", n) for n in "24"),
        ("all full", "4"),
        *(("Transformers", n) for n in "14"),
    ]
    assert re.findall(r"^\| torch \| (\w+)", out, re.MULTILINE) == ["intra", "local", "full", "staircase"]
    assert re.search(r"^\| 160 \|.*×", out, re.MULTILINE)
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")


def test_the_baseline_is_the_same_model():
    config = compose(["stage=hd4", "model=reference", *TINY])
    assert sum(parameter.numel() for parameter in Baseline(config).parameters()) == parameter_count(config.model, 4)


def test_mistakes_are_named():
    assert "no section 'step'" in refusal("bench", "step")
    assert "parallel.tp=2" in refusal("bench", "parallel.tp=2")
