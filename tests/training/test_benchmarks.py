import json
import os
import random
import sys

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hdtrain as api
from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.data.tokenizer import auto_tokenizer
from hdtrain.step import likelihoods
from tests.support.commands import hdtrain, metrics, refusal, small_run
from tests.support.hf import edit_config, greedy_without_cache, load_export, save_byte_base
from tests.support.processes import Ranks
from tests.support.prose import prose
from tests.support.sabotage import wrap
from tests.support.tasks import use_only_local_tasks, write_choice_task, write_task

TEXT = " ".join(prose(4000).split())
TINY = ("model.layers=2", "model.mirror_layers=0", "+stage=hd1")
PERPLEXITY = [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}, {"metric": "acc"}]


@pytest.fixture(scope="module", autouse=True)
def local_tasks_only():
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("HF_DATASETS_OFFLINE", "1")
        use_only_local_tasks(patched.setattr)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its context is longer than the runs' data.seq_len, and shorter than some requests."""
    save_byte_base(folder := tmp_path_factory.mktemp("base") / "model")
    values = json.loads((folder / "config.json").read_text())["hdtrain"]
    edit_config(folder, max_position_embeddings=70, hdtrain=values | {"model": values["model"] | {"max_length": 70}})
    return folder


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, base):
    """Every kind of request. Two of the four last words are those that the base would write."""
    folder, model = tmp_path_factory.mktemp("tasks"), load_export(base)
    brier = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    brier["metric_list"] = [{"metric": name} for name in ("acc", "acc_norm", "brier_score")]
    items = [{"q": TEXT[9 * at : 12 * at + 3], "choices": ["A", "B", "C"], "a": at % 3} for at in range(7)]
    write_task(folder, "letters", items, **brier, num_fewshot=2, fewshot_split="test", tag="tagged")
    items = [{"q": TEXT[5 * at : 15 * at], "choices": ["the end", "a"], "a": at % 2} for at in range(5)]
    write_task(folder, "endings", items, **brier)
    write_choice_task(folder, items[1:], "member")
    group = {"group": "grouped", "task": ["member"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "grouped.yaml").write_text(yaml.safe_dump(group))

    questions = (TEXT[at : at + 20].strip() for at in range(500))
    replies = ((text, bytes(greedy_without_cache(model, text.encode(), 2))) for text in questions)
    printable = ({"q": text, "a": reply.decode()} for text, reply in replies if reply.isalpha())
    items = [next(printable), next(printable)]
    items += [items[0] | {"a": items[0]["a"][0] + "~"}, items[1] | {"a": "~" + items[1]["a"][1]}]
    write_task(folder, "words", items, output_type="loglikelihood", target_delimiter="", metric_list=PERPLEXITY)
    items = [{"q": "", "a": TEXT[:size]} for size in (1, 30, 200)]
    write_task(folder, "texts", items, output_type="loglikelihood_rolling", metric_list=[{"metric": "bits_per_byte"}])
    write_task(folder, "writes", items, output_type="generate_until", generation_kwargs={"until": ["."]})
    return folder


NAMES = "tagged,endings,grouped,words,texts"


def keys(tasks, names=NAMES):
    return f"eval.tasks=[{names}]", f"eval.include_path={tasks}"


def scores_in(values, prefix="eval/"):
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def by_the_command(model, tasks, *options, names=NAMES):
    """Through the exported modeling file, and the harness's own batches."""
    file = tasks / "results.json"
    file.unlink(missing_ok=True)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *unused, **options: 0.0)
        hdtrain("eval", model, f"--tasks={names}", "--include-path", tasks, "--json", file, *options)
    (results,) = json.loads(file.read_text())["models"].values()
    found = {f"{task}/{name}": value for task, values in results.items() for name, value in values.items()}
    return pytest.approx({key: value for key, value in found.items() if "_stderr" not in key}, rel=1e-4)


def from_base(base, folder, corpus, *overrides):
    run = [each for each in small_run(folder, corpus, *overrides) if not each.startswith("model.")]
    return [f"init.checkpoint={base}", "+stage=hd2", "train.steps=3", *run]


def losses(folder):
    return [[line.get(key) for key in ("loss", "grad_norm", "valid_loss")] for line in metrics(folder)]


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_a_run_scores_as_the_command_does(base, tasks, tmp_path, corpus):
    before = generators()
    said = hdtrain(
        "train", *from_base(base, tmp_path, corpus, *keys(tasks), "eval.every=2", "tensorboard.enabled=true")
    )
    assert generators() == before and "Warning" not in said.err and not said.out
    first, second, last = metrics(stage := tmp_path / "hd2")
    expansion = json.loads((stage / "expansion.json").read_text())
    assert scores_in(expansion["before"]) == scores_in(first, "step0/eval/") == by_the_command(base, tasks)
    assert expansion["before"]["eval/words/acc"] == 0.5
    assert scores_in(expansion["after"]) == scores_in(first, "step0/after/eval/") != scores_in(expansion["before"])
    assert scores_in(last) == by_the_command(stage, tasks)
    assert not scores_in(first) and scores_in(second).keys() == scores_in(last).keys()
    events = EventAccumulator(str(stage / "tensorboard")).Reload().Scalars("eval/texts/bits_per_byte")
    expected = [each["eval/texts/bits_per_byte"] for each in (expansion["before"], second, last)]
    assert [event.step for event in events] == [0, 2, 3]
    assert [event.value for event in events] == pytest.approx(expected)


def test_the_base_is_scored_without_new_tokens(base, tasks, tmp_path, corpus):
    tokenizer = auto_tokenizer(base)
    tokenizer.add_tokens(["the"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings = f"data.tokenizer={tmp_path / 'tokenizer'}", "train.steps=1", *keys(tasks, "texts")
    (line,) = api.train(from_base(base, tmp_path / "run", corpus, *settings)).metrics
    assert scores_in(line, "step0/eval/") == by_the_command(base, tasks, names="texts")
    assert scores_in(line) == by_the_command(tmp_path / "run/hd2", tasks, names="texts")


class StopsAtTwo(api.Callback):
    def on_step(self, metrics):
        if metrics["step"] == 2:
            self.stage.request_stop()


def test_training_is_unchanged_and_the_keys_may_change(tasks, tmp_path, corpus):
    """From random weights, with experts and no validation text."""
    settings = (*TINY, "train.steps=4", "data.valid_fraction=0", "model.moe.balance_over=batch")
    hdtrain("train", *small_run(tmp_path / "plain", corpus, *settings))
    run = small_run(tmp_path / "scored", corpus, *settings)
    api.train([*run, *keys(tasks, "texts"), "eval.every=1"], callbacks=[StopsAtTwo()])
    hdtrain("train", *run, *keys(tasks, "endings"), "eval.limit=3")
    lines = metrics(stage := tmp_path / "scored/hd1")
    assert losses(stage) == losses(tmp_path / "plain/hd1")
    assert [{key.split("/")[0] for key in scores_in(line)} for line in lines] == [{"texts"}] * 2 + [set(), {"endings"}]
    assert scores_in(lines[-1]) == by_the_command(stage, tasks, "--limit=3", names="endings")
    expansion = json.loads((stage / "expansion.json").read_text())
    assert expansion["before"] == expansion["after"] == {"eval/texts/bits_per_byte": pytest.approx(8, abs=0.1)}


MOE = ("model.layers=4", "model.mirror_layers=1", "+stage=hd2", "train.progressive=false", "train.steps=2")
LAYOUTS = {
    "tp": (2, "parallel.tp=2"),
    "cp": (2, "parallel.cp=2"),
    "vpp": (2, "parallel.pp=2", "parallel.vpp=2"),
    "ep": (2, "parallel.ep=2", "parallel.overlap=on"),
}
FURTHER_LAYOUTS = {
    "tp-cp": (4, "parallel.tp=2", "parallel.cp=2"),
    "dp-pp": (4, "parallel.pp=2"),
    "recurrent": (2, "parallel.cp=2", "model.deltanet.layers=[1]", "model.mirror_layers=0"),
}


def train_each(runs):
    likelihoods.ROUND = 2  # so that a scoring has several
    if os.environ["RANK"] == "0":
        use_only_local_tasks()
    for run in runs:
        api.train(json.loads(run))


def in_layouts(layouts, tasks, folder, corpus):
    runs = {name: small_run(folder / name, corpus, *MOE, *keys(tasks), *each) for name, (_, *each) in layouts.items()}
    for count in {each[0] for each in layouts.values()}:
        own = [json.dumps(run) for name, run in runs.items() if layouts[name][0] == count]
        Ranks(count, own, folder / "log", program=train_each).succeed()
    for name in layouts:
        assert scores_in(metrics(folder / name / "hd2")[-1]) == by_the_command(folder / name / "hd2", tasks), name


@pytest.mark.long
def test_each_kind_of_layout_scores_as_the_command_does(tasks, tmp_path, corpus):
    in_layouts(LAYOUTS, tasks, tmp_path, corpus)


@pytest.mark.exhaustive
def test_further_layouts_do_too(tasks, tmp_path, corpus):
    in_layouts(FURTHER_LAYOUTS, tasks, tmp_path, corpus)


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["lora.rank=2", "train.fuse=on", "parallel.tp=2"])
def test_more_runs_from_a_base_are_unchanged(setting, base, tasks, tmp_path, corpus):
    for name, more in (("scored", (*keys(tasks), "eval.every=1")), ("plain", ())):
        run = from_base(base, tmp_path / name, corpus, setting, *more)
        Ranks(1 + ("tp" in setting), [json.dumps(run)], tmp_path / "log", program=train_each).succeed()
    first, _, last = metrics(stage := tmp_path / "scored/hd2")
    assert losses(stage) == losses(tmp_path / "plain/hd2")
    assert first["step0/eval/words/acc"] == 0.5
    assert scores_in(last) == by_the_command(stage, tasks)


def test_requests_fill_their_sequences_and_share_an_input(one_rank):
    generator = np.random.default_rng(0)
    inputs = [generator.integers(1000, size=generator.integers(5, 60)).tolist() for _ in range(300)]
    packed = likelihoods.PackedRequests.of(([(each, [letter])] for each in inputs for letter in range(4)), 128, 2)
    assert (packed.requests, packed.tokens, packed.length) == (1200, sum(map(len, inputs)), 256)
    assert packed.tokens > 0.95 * 256 * len(packed.sequences)


def test_by_default_scoring_is_a_small_share(tasks, tmp_path, corpus):
    """The texts have 255 tokens of input, which cost 0.66 steps. That is 5% of 13.3."""
    run = small_run(tmp_path, corpus, *TINY, "train.steps=15", *keys(tasks, "texts"), "data.seq_len=32")
    assert "and every 14 steps" in hdtrain("train", *run).err
    assert [line["step"] for line in metrics(tmp_path / "hd1") if scores_in(line)] == [14, 15]


def test_mistakes_are_refused_before_any_work(tasks, tmp_path, corpus, monkeypatch):
    own = write_choice_task(tmp_path / "own", [], "lost")
    (own / "lost.jsonl").unlink()
    write_task(own, "broken", [{"q": "Q", "a": "A"}], output_type="loglikelihood", doc_to_text="{{ nothing }}")
    run = small_run(tmp_path / "run", corpus, *TINY, "train.steps=1")
    for given, words in (
        (keys(tasks, "wirds"), "no task wirds. Did you mean words"),
        (keys(tasks, "words,writes"), "writes generates text"),
        (keys(own, "lost"), "the data of lost cannot be read"),
        (keys(own, "broken"), "'nothing' is undefined"),
        (keys(tmp_path / "none"), "eval.include_path: there is no folder"),
    ):
        assert words in refusal("train", *run, *given)
    assert "writes generates text" in refusal("submit", "--dry-run", "cluster=cpu", *run, *keys(tasks, "writes"))
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "pip install 'lm-eval[hf]'" in refusal("train", *run, *keys(tasks))
    assert not (tmp_path / "run").exists()


def test_a_failure_in_scoring_loses_no_work(tasks, tmp_path, corpus, monkeypatch):
    """The harness fails at step 2, and the forward pass at step 6. Each step seems to take 100 s."""
    calls = []

    def harness(original, *arguments):
        return 1 / 0 if len(calls) == 2 else original(*arguments)

    def forward(original, *arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyError("mine")
        return original(*arguments)

    def later(original, saver, *arguments):
        saver._saved_at -= 100
        return original(saver, *arguments)

    wrap("hdtrain.inference.likelihood_tasks:LikelihoodTasks.results", harness, monkeypatch.setattr)
    wrap("hdtrain.step.likelihoods:PackedRequests.likelihoods", forward, monkeypatch.setattr)
    wrap("hdtrain.training.saver:Saver.after_step", later, monkeypatch.setattr)
    run = small_run(
        tmp_path, corpus, *TINY, "train.steps=8", *keys(tasks, "texts"), "eval.every=2", "checkpoint.keep=9"
    )
    with pytest.raises(KeyError, match="mine"):
        api.train(run)
    assert [bool(scores_in(line)) for line in metrics(tmp_path / "hd1")] == [False] * 3 + [True] + [False] * 2
    assert [int(path.name[5:]) for path in checkpoints(tmp_path / "hd1")] == [3, 5, 6]


def test_a_stop_ends_a_long_scoring_but_not_the_last(tasks, tmp_path, corpus, monkeypatch):
    class Stops(api.Callback):
        def during_step(self, step):
            self.stage.request_stop()
            return super().during_step(step)

    monkeypatch.setattr("hdtrain.step.likelihoods.ROUND", 1)
    run = small_run(tmp_path, corpus, *TINY, "train.steps=2", *keys(tasks, "texts"), "eval.every=1")
    assert [api.train(run, callbacks=[Stops()]).finished for _ in range(2)] == [False, True]
    first, last = metrics(tmp_path / "hd1")
    assert not scores_in(first) and scores_in(last) == by_the_command(tmp_path / "hd1", tasks, names="texts")


def test_a_callback_logs_values_of_its_own(tmp_path, corpus):
    class Adds(api.Callback):
        def on_step(self, metrics):
            metrics.update(loss=-1, twice=2 * metrics["step"], tensor=torch.tensor(0.5), nan=np.float32("nan"), no=[1])

        def on_validation(self, metrics):
            metrics["gap"] = metrics["valid_loss"] - 1

    run = small_run(tmp_path, corpus, *TINY, "train.steps=2", "tensorboard.enabled=true")
    first, last = api.train(run, callbacks=[Adds()]).metrics
    assert (first["twice"], first["tensor"], first["nan"]) == (2, 0.5, None) and first["loss"] > 0
    assert last["gap"] == last["valid_loss"] - 1 and not {"no", "gap"} & first.keys()
    events = EventAccumulator(str(tmp_path / "hd1/tensorboard")).Reload().Scalars("twice")
    assert [(event.step, event.value) for event in events] == [(1, 2), (2, 4)]
