import json
import shutil
import statistics
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from hdtrain.report import run_figures, tables
from hdtrain.report.page import render
from hdtrain.report.runs import read_runs
from hdtrain.trial.baseline import answers
from tests.support.commands import hdtrain, metrics, refusal, small_run, write_jsonl


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.rows, self.text = set(), [], [], ""
        self.captions = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.captions += [value for name, value in attributes if name == "alt"]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.text = ""

    def handle_data(self, data):
        self.text += data

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self.text)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("sweep")
    hdtrain("train", "--multirun", "+stage=hd2", *small_run(folder, corpus, "train.steps=3", "train.seed=1,2"))
    return folder


def page_of(folder, *arguments):
    hdtrain("report", *arguments, "--output", folder / "page.html")
    return Page(folder / "page.html")


def test_the_page_stands_alone_and_gives_the_runs_figures(sweep, tmp_path):
    page = page_of(tmp_path, sweep)
    assert all(address.startswith("data:image/") for address in page.addresses)
    assert {"Learning rate", "Gradient norm, before clipping", "Busiest expert over the mean"} < set(page.captions)
    lines = [metrics(sweep / f"train.seed={seed}/hd2")[-1] for seed in (1, 2)]
    expected = [f"{lines[1]['total_flops']:.2e}", *(f"{lines[1][key]:.4f}" for key in ("loss", "valid_loss"))]
    assert page.rows[2][:7] == ["train.seed=2", "hd2", "finished", "768", *expected]

    losses = [line["valid_loss"] for line in lines]
    assert page.rows[4][:4] == [
        "as train.seed=1",
        "2",
        f"{statistics.mean(losses):.4f}",
        f"{statistics.stdev(losses):.4f}",
    ]
    assert page.rows[5:8] == [["Run", "train.seed"], ["train.seed=1", "1"], ["train.seed=2", "2"]]
    expansion = json.loads((sweep / "train.seed=2/hd2/expansion.json").read_text())
    jump = expansion["after"]["valid_loss"] - expansion["before"]["valid_loss"]
    assert float(page.rows[12][6]) == pytest.approx(jump, abs=5e-5)

    lines = metrics(sweep / "train.seed=2/hd2")
    spent = {
        key: sum(line.get(f"{key}_time", 0) for line in lines) for key in ("backward", "step", "save", "validation")
    }
    shares, backward = dict(zip(page.rows[13], page.rows[-1], strict=True)), spent.pop("backward")
    assert shares["Backward"] == f"{backward / sum(spent.values()):.1%}" and "Communication" not in shares


def test_the_curves_are_the_metrics_with_the_boundary_and_the_jump(sweep):
    (run,) = read_runs([sweep / "train.seed=1"])
    first, second = (metrics(sweep / "train.seed=1" / stage) for stage in ("hd1", "hd2"))
    expansion = json.loads((sweep / "train.seed=1/hd2/expansion.json").read_text())
    for unit in ("tokens", "flops"):
        training, validation = (run_figures.curve([(run, "red")], name, unit) for name in ("loss", "valid_loss"))
        (_, curve, boundary), key = training.axes[0].lines, f"total_{unit}"
        assert curve.get_xydata().tolist() == [[line[key], line["loss"]] for line in second]
        assert boundary.get_xdata()[0] == first[-1][key]
        jump = [[first[-1][key], expansion[when]["valid_loss"]] for when in ("before", "after")]
        assert any(line.get_xydata()[:2].tolist() == jump for line in validation.axes[0].lines)


def test_names_and_values_stay_text(sweep, corpus, tmp_path):
    name = "<script>$x_$ & {{7*7}} 运行"
    odd_corpus = shutil.copy(corpus, tmp_path / "<b>.jsonl")
    hdtrain("train", "+stage=hd1", *small_run(tmp_path / name, odd_corpus, "train.steps=0", "model=tiny-dense"))
    shutil.copytree(sweep / "train.seed=1", tmp_path / "plain")
    page = page_of(tmp_path, tmp_path / name, tmp_path / "plain", "--title", "<i>t</i>")
    assert not page.tags & {"script", "b", "i"}
    assert page.rows[1][:4] == [name, "hd1", "finished", "0"]
    assert any(str(odd_corpus) in row for row in page.rows)
    assert "differ in data.train" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_run_in_progress_with_skipped_steps_and_no_checkpoint(tmp_path):
    (tmp_path / "run/hd1").mkdir(parents=True)
    (tmp_path / "new/hd1").mkdir(parents=True)
    (tmp_path / "new/hd1/metrics.jsonl").touch()
    lines = [{"step": step, "tokens": step, "total_tokens": step, "loss": step} for step in range(1, 1002)]
    lines[-1] |= {"loss": None, "skipped": True}
    with open(write_jsonl(tmp_path / "run/hd1/metrics.jsonl", lines), "a") as file:
        file.write('{"step": 10')
    page = page_of(tmp_path, tmp_path / "run", tmp_path / "new")
    assert page.rows[1][2:6] == ["step 1,001", "1,001", "950.5000"]
    assert page.captions == ["Training loss"] and page.rows[2][3] == tables.NOTHING
    assert page.rows[2][2] == "no step yet" and page.rows[-1][3] == "1"
    _, means = run_figures.binned(read_runs([tmp_path / "run/hd1"])[0].stages[0], "loss", "tokens")
    assert np.array_equal(means, np.arange(3, 1000, 5))


def test_forgetting_is_against_the_base_and_on_like_text(tmp_path):
    """hd4 holds out other text of `web`, on which the same model scores 0.5 higher."""
    names = "valid_loss/web", "valid_bpb/web", "eval/<b>/acc", "eval/lambada/perplexity"
    stages = {"hd2": ((7, 1.0, 0.5, 30), (7, 1.1, 0.6, 20)), "hd4": ((7, 1.6, 0.6, 20), (7, 1.8, 0.4, 25))}
    stages["sft"] = ((7, 1.8, 0.4, 25), (7, 1.8, 0.45, 25))
    for at, (stage, values) in enumerate(stages.items(), 1):
        (folder := tmp_path / "run" / stage).mkdir(parents=True)
        before, end = (dict(zip(names, each, strict=True)) for each in values)
        (folder / "expansion.json").write_text(json.dumps({"from_streams": 1, "before": before, "after": {}}))
        line = {"step": 1, "tokens": 5, "total_tokens": 5 * at, "loss": 1, "$<i>": at, "never": None}
        write_jsonl(folder / "metrics.jsonl", [line | end])
    page, text = page_of(tmp_path, tmp_path / "run"), (tmp_path / "page.html").read_text()
    assert page.rows[1:4] == [
        ["web, bits per byte", "1.0000 → 1.8000 (+0.3000)"],
        ["<b>, acc", "0.5000 → 0.4000 (-0.1000)"],
        ["lambada, perplexity", "30.0000 → 25.0000 (-5.0000)"],
    ]
    assert "run is worse than its base on web (+0.3000 bits per byte), &lt;b&gt; (-0.1000 acc)." in text
    assert "run/sft is no worse than its base" in text and not page.tags & {"b", "i"}
    assert page.captions == 2 * ["web, bits per byte", "<b>, acc", "lambada, perplexity", "Training loss", "$<i>"]
    curves = (run_figures.curve([(run, "red")], names[2]).axes[0].lines[0] for run in read_runs([tmp_path / "run"]))
    assert [each.get_xydata().tolist() for each in curves] == [[[0, 0.5], [5, 0.6]], [[0, 0.4], [5, 0.45]]]


def test_runs_of_earlier_releases(tmp_path):
    stored = Path(__file__).parents[1] / "release"
    runs = read_runs([stored / "cc1f096/run", stored / "53c2618/run-long", *stored.glob("8af08a6/run*")])
    assert "Not known for 8af08a6/run:" in "\n".join(answers(runs)) and "The long stages" in render(runs, "")


def test_a_report_that_cannot_be_written_leaves_the_last_one(sweep, tmp_path):
    (page := tmp_path / "report.html").write_text("The last one")
    (tmp_path / "report.html.partial").symlink_to("/dev/full")
    assert f"Cannot write {page}: No space" in refusal("report", sweep, f"--output={page}")
    assert page.read_text() == "The last one"


def test_mistakes(sweep, tmp_path):
    assert "There is no folder" in refusal("report", tmp_path / "absent")
    assert "holds no metrics.jsonl" in refusal("report", tmp_path)
    assert "ends in .html" in refusal("report", sweep, "--output", sweep / "train.seed=1/hd1/metrics.jsonl")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\nstep 2\n')
    assert "metrics.jsonl, line 2" in refusal("report", tmp_path, "--output", tmp_path)
