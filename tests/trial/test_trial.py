import json
import shutil
from itertools import combinations

import pytest
from safetensors.torch import load_file, save_file

from hdtrain.config.convert import differences
from hdtrain.trial import statistics
from hdtrain.trial.arms import Design, make_arms
from hdtrain.trial.verdict import Curve, judge
from hdtrain.trial.wording import in_words
from tests.support.commands import file_stamps, hdtrain, metrics, refusal, small_run
from tests.support.processes import run_module

TINY = ("model.layers=2", "model.mirror_layers=0", "model.moe.experts=0", "hd.layout=full", "train.peak_tflops=1")
RECIPE = ("data.seq_len=32", "train.global_batch=4", "data.valid_fraction=0.1", "data.valid_sequences=12")


@pytest.fixture(scope="module")
def command(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("base")
    hdtrain("train", "+stage=hd1", *small_run(folder, corpus, *TINY, "train.steps=30"))
    return [f"init.checkpoint={folder / 'hd1'}", f"data.train={corpus}", *RECIPE, "train.peak_tflops=1"]


@pytest.fixture(scope="module")
def trial(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("trial")
    arms = ["--equal-flops", "--arm", "again", "stage.streams=1", "--arm", "idle", "stage.streams=1", "optim.lr=0"]
    arguments = ["trial", *command, f"run.dir={folder}", "train.steps=8", "stage.lr_factor=0.3", *arms]
    return folder, arguments, hdtrain(*arguments)


def comparisons(folder):
    return {each["arm"]: each for each in json.loads((folder / "trial.json").read_text())["comparisons"]}


def test_the_default_arms_differ_in_n_alone(command, tmp_path):
    one, four = (arm.first.config for arm in make_arms(Design([*command, f"run.dir={tmp_path}/trial"])))
    assert {key for key in differences(one, four) if "chain." not in key} == {"run.dir", "stage.name", "stage.streams"}
    assert (one.stage.streams, four.stage.streams) == (1, 4)


def test_a_recipe_reaches_its_own_arm_and_lies_between_the_experiment_and_typed_keys(command, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("hd: {layout: 'every:2'}\noptim: {table_lr_factor: 2}\n")
    named = [["fast", "recipe=fast-tables", "train.table_noise=0.5"]]
    design = Design([*command, "experiment=mine", f"run.dir={tmp_path}/trial"], named=named, config_dir=tmp_path)
    _, plain, fast = (arm.first.config for arm in make_arms(design))
    assert (plain.hd.layout, plain.optim.table_lr_factor, plain.train.table_noise) == ("every:2", 2, 0)
    assert (fast.hd.layout, fast.optim.table_lr_factor, fast.train.table_noise) == ("full", 15, 0.5)
    assert fast.optim.table_weight_decay == 0


def test_the_verdict_is_printed_and_kept(trial):
    folder, _, outcome = trial
    found = comparisons(folder)
    assert {name: each["verdict"] for name, each in found.items()} == {
        "n4": "too short to tell",
        "again": "identical",
        "idle": "worse",
        "n1-equal-flops": "better",
    }
    last = {name: metrics(next(folder.glob(f"{name}/hd*")))[-1] for name in ("n1", "n4", "n1-equal-flops")}
    assert found["n4"]["gap"] == pytest.approx(last["n4"]["valid_loss"] - last["n1"]["valid_loss"], abs=1e-9)
    assert last["n1-equal-flops"]["total_flops"] == pytest.approx(last["n4"]["total_flops"], rel=0.1)
    assert found["n4"]["streams_differ"] is False and "the peak learning rate" in found["idle"]["recipe_differences"]
    assert "n4 against n1: too short to tell." in outcome.out and "have not begun to differ" in outcome.out
    assert outcome.err.index("FLOPs with validation: about") < outcome.err.index("Run 1 of 5")
    assert "The gap to the control" in (folder / "report.html").read_text()
    assert not any(each["unmatched"] for each in found.values()) and not found["n1-equal-flops"]["recipe_differences"]


def test_the_streams_are_judged_against_the_arm_with_their_flops_and_the_report_has_every_verdict(trial, tmp_path):
    folder, _, outcome = trial
    found = json.loads((folder / "trial.json").read_text())["at_equal_flops"]
    mine, theirs = (metrics(next(folder.glob(f"{name}/hd*")))[-1]["valid_loss"] for name in ("n4", "n1-equal-flops"))
    assert (found["arm"], found["against"], found["verdict"]) == ("n4", "n1-equal-flops", "worse")
    assert found["gap"] == pytest.approx(mine - theirs, abs=1e-9)
    hdtrain("report", folder, f"--output={tmp_path / 'again.html'}")
    verdicts = [line for line in outcome.out.splitlines() if " against " in line]
    for page in (folder / "report.html", tmp_path / "again.html"):
        assert len(verdicts) == 5 and all(line in page.read_text() for line in verdicts)


def test_an_arm_that_diverges_is_a_verdict_and_the_others_finish(command, tmp_path):
    arms = ["--streams=1", "--arm", "wild", "optim.lr=1e30", "--arm", "last", "optim.lr=0"]
    arguments = ["trial", *command, f"run.dir={tmp_path}", "train.steps=4", "failures.most_in_a_row=1", *arms]
    assert "wild against n1: diverged." in hdtrain(*arguments).out and comparisons(tmp_path)["last"]["gap"] > 0
    before = file_stamps(tmp_path / "wild")
    assert "wild against n1: diverged." in hdtrain(*arguments).out and file_stamps(tmp_path / "wild") == before


def test_a_difference_that_no_key_asked_for_is_refused_or_named(command, corpus, tmp_path):
    base, text = tmp_path / "base", tmp_path / "text.jsonl"
    shutil.copy(corpus, text)
    hdtrain("export", command[0].partition("=")[2], base, "--no-check")
    shared = [*command, f"init.checkpoint={base}", f"data.train={text}", f"data.valid={corpus}", "train.steps=2"]
    trial = ["trial", *shared, f"run.dir={tmp_path / 'trial'}", "--streams=1", "--arm", "first", "optim.lr=0"]
    hdtrain(*trial)
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] + 1e-6}, base / "model.safetensors")
    later = [*trial, "--arm", "later", "stage.streams=1", "train.steps=3"]
    assert f"init.checkpoint={base} has changed" in refusal(*later) and not (tmp_path / "trial/later").exists()

    # As a job that was queued before the change would.
    text.write_text(corpus.read_text() * 2)
    hdtrain(
        "train",
        *make_arms(Design([*shared, f"run.dir={tmp_path / 'trial'}"], [1], [["later", "optim.lr=0"]]))[
            1
        ].first.overrides,
    )
    later = [*trial, "--arm", "later", "optim.lr=0", "train.steps=3"]
    assert "In the run n1: " in (message := refusal(*later)) and f"data.train ({text}) has changed" in message
    arms = make_arms(
        Design([*shared, f"run.dir={tmp_path / 'trial'}"], [1], [["later", "optim.lr=0", "train.steps=3"]])
    )
    hdtrain("train", *arms[1].first.overrides)
    verdict = judge(arms)
    assert "but the two are not matched" in "\n".join(in_words(verdict))
    found = " ".join(verdict["comparisons"][0]["unmatched"])
    assert "another model" in found and "other text" in found and "after step 2, train.steps 2 → 3" in found


def test_the_progressive_chain_is_an_arm_with_the_schedule_of_the_control(command, tmp_path):
    arms = ["--streams=1,4", "--arm", "chain", "train.progressive=true"]
    hdtrain("trial", *command, f"run.dir={tmp_path}", "train.steps=7", *arms)
    control, chain = metrics(tmp_path / "n1/hd1"), metrics(tmp_path / "chain/hd2") + metrics(tmp_path / "chain/hd4")
    assert [line["lr"] for line in chain] == [line["lr"] for line in control]
    found = comparisons(tmp_path)["chain"]
    assert found["gap"] == pytest.approx(chain[-1]["valid_loss"] - control[-1]["valid_loss"], abs=1e-9)
    flops = [sum(line["flops"] for line in lines) for lines in (chain, control)]
    assert found["flops_ratio"] == pytest.approx(flops[0] / flops[1])
    assert not found["recipe_differences"] and not found["unmatched"]


def test_a_trial_resumes_to_the_same_verdict_and_trains_nothing_twice(trial):
    folder, arguments, outcome = trial
    control = file_stamps(folder / "n1")
    shutil.rmtree(folder / "n4/hd4/step_0000008")
    assert hdtrain(*arguments).out == outcome.out and file_stamps(folder / "n1") == control


def test_a_dry_run_gives_the_cost_or_the_jobs_and_writes_nothing(command, tmp_path):
    arguments = ["trial", *command, f"run.dir={tmp_path / 'trial'}", "--seeds=1,2", "--dry-run"]
    assert "4 runs are not finished" in hdtrain(*arguments).err
    outcome = hdtrain(*arguments, "cluster=gpu", "train.global_batch=8", "--submit")
    assert "GPU-hours" in outcome.err and outcome.out.count("#SBATCH --nodes") == 4
    assert not (tmp_path / "trial").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--streams=4"], "needs two arms"),
        (["--arm", "short", "data.seq_len=16"], "sets data.seq_len, which all arms must share"),
        (["--arm", "typo", "optim.lrr=1"], "In the arm typo: There is no key optim.lrr"),
        (["--arm", "../up", "optim.lr=1"], "give a name"),
        (["--arm", "n4", "optim.lr=1"], "each name once"),
        (["stages.hd4.optim.lr=1e-3"], "would reach only some arms"),
        (["data.valid_sequences=0"], "held-out text"),
        (["train.steps=0"], "at least one step"),
        (["--arm", "other", "data.train=builtin:python"], "would hold out other text"),
        (["--arm", "other", "data.text_field=body"], "changes data.text_field"),
        (["+stage=long", "--streams=1,4"], "no arm at n=4"),
    ],
)
def test_mistakes_are_refused_before_any_run(command, tmp_path, arguments, named):
    assert named in refusal("trial", *command, f"run.dir={tmp_path / 'trial'}", *arguments)
    assert not (tmp_path / "trial").exists()


@pytest.mark.long
def test_runs_of_one_recipe_on_other_orders_of_the_text_are_rarely_called_different(command, tmp_path):
    design = Design([*command, f"run.dir={tmp_path}", "train.steps=24"], seeds=range(10))
    runs = make_arms(design)[0].runs.values()
    for run in runs:
        hdtrain("train", *run.overrides)
    pairs = list(combinations(map(Curve.read, runs), 2))
    called = [statistics.gap([one.less(other)], one.targets).sign != 0 for one, other in pairs]
    assert sum(called) <= 0.1 * len(pairs)


@pytest.mark.long
def test_two_ranks_and_two_seeds_give_the_verdict_of_one_process(command, tmp_path):
    arguments = ["trial", *command, "train.steps=4", "--seeds=1,2", "--streams=1,2"]
    hdtrain(*arguments, f"run.dir={tmp_path / 'one'}")
    printed = run_module(2, "hdtrain", *arguments, f"run.dir={tmp_path / 'two'}", "parallel.tp=2")
    one, two = (comparisons(tmp_path / name)["n2"] for name in ("one", "two"))
    for key in ("gap_by_seed", "interval", "stream_similarity"):
        assert two[key] == pytest.approx(one[key], abs=1e-4)
    assert printed.count("By seed") == 1
