"""Budgets, and the defaults that are chosen with them. Nothing here trains."""

import json

import pytest

from hdtrain.cluster.stages import plan_run
from hdtrain.optim.schedule import learning_rate
from hdtrain.run.chain import resolve_chain
from tests.support.commands import hdtrain, refusal, write_jsonl
from tests.support.hf import save_byte_base

STEP = ("data.seq_len=100", "train.global_batch=10")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_byte_base(folder)
    return f"init.checkpoint={folder}"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def steps(*overrides):
    return [config.steps for config in resolve_chain(overrides).stages]


def by_step(*overrides):
    return [
        (config.train.global_batch, config.data.seq_len, config.data.valid_sequences, learning_rate(config, step + 1))
        for config in resolve_chain(overrides).stages
        for step in range(config.steps)
    ]


def test_the_demo_keeps_its_text_and_its_sizes():
    stages = resolve_chain(["+stage=hd4"]).stages
    assert [config.stage.tokens for config in stages] == [200_000, 80_000, 60_000]
    assert {(c.data.train, c.data.seq_len, c.train.global_batch) for c in stages} == {("builtin:python", 256, 8)}


@pytest.mark.parametrize("key", ["base", "model=narrow", "model.hidden=4096", "stages.hd2.data.train=a.jsonl"])
def test_the_demo_text_is_for_the_demo_alone(key, base, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "some text " * 99}])
    command = ["+stage=hd4", base if key == "base" else key, "train.steps=1"]
    assert "data.train is not set" in refusal("train", *command)
    assert "data.train is not set" in refusal("submit", "--dry-run", "cluster=cpu", *command)
    assert resolve_chain([*command, "data=python"]).stages[-1].data.train == "builtin:python"
    assert not (tmp_path / "runs/default/hd4").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["stage.tokens=3e6"], [10_000, 4000, 3000]),
        (["stage.tokens=3e6", "stages.hd1.stage.tokens=1e3"], [1, 4000, 3000]),
        (["stages.hd2.train.steps=8"], [20, 8, 6]),
        (["stages.hd2.stage.tokens=0", "stage.tokens=3e3"], [10, 0, 3]),
        (["train.tokens=1.7e6"], [1000, 400, 300]),
        (["train.tokens=3001"], [2, 1, 1]),
        (["train.tokens=1e5", "stages.hd1.train.steps=30"], [30, 40, 30]),
        (["train.tokens=3.2e5", "stages.hd4.stage.tokens=4e4"], [200, 80, 40]),
        (["train.steps=9", "train.tokens=1e9"], [9, 9, 9]),
    ],
)
def test_each_stage_gets_its_share(overrides, expected):
    assert steps("+stage=hd4", *STEP, *overrides) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.tokens=1e9", "stage.tokens=1e9"], "either train.tokens"),
        (["train.tokens=1e9", "train.epochs=1"], "either train.tokens or train.epochs"),
        (["train.tokens=2000"], "too few steps"),
        (["train.tokens=1e9", "stages.hd2.stage.tokens=5e8"], "leave hd1 almost nothing"),
        (["data.source=own.py:Own"], "Give a budget"),
        (["train.epochs=1", "stages.hd1.data.train=a", "data.train=b"], "read different text"),
        (["optim.schedule_over=chain", "stages.hd2.optim.warmup=0.3"], "optim.warmup is set for some"),
        (["run.until=hd8"], "Choose from: hd1, hd2, hd4"),
        (["chain.budget=5"], "There is no key"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(overrides, message):
    assert message in refusal("plan", "+stage=hd4", *STEP, *overrides)


@pytest.mark.parametrize(("keys", "epochs"), [([], 1), (["train.epochs=2.5"], 2.5), (["train.epochs=0.5"], 0.5)])
def test_a_chain_reads_the_text_so_many_times(keys, epochs, base, corpus, tmp_path):
    tokens = sum(len(json.loads(line)["text"].encode()) + 1 for line in corpus.read_text().splitlines())
    stages = resolve_chain(["+stage=hd4", base, f"data.train={corpus}", "data.valid_fraction=0", *keys]).stages
    assert 0 <= sum(c.steps * c.step_tokens for c in stages) - epochs * tokens < stages[0].step_tokens
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "keys", [[], ["train.epochs=7", "optim=wsd"], ["train.tokens=1234567", "stage.lr_factor=0.5"], ["optim.lr=0.1"]]
)
@pytest.mark.parametrize("target", ["hd4", "hd8"])
def test_the_baseline_has_the_same_batch_and_learning_rate_at_every_step(target, keys, base, corpus):
    common = [base, f"data.train={corpus}", *keys]
    assert by_step(f"+stage={target}", *common) == by_step("+stage=hd1", *common)


def test_a_schedule_for_each_stage(base):
    stages = resolve_chain(["+stage=hd4", base, "train.steps=100", "optim.schedule_over=stage"]).stages
    for config, peak in zip(stages, (2.5e-5, 1.5e-5), strict=True):
        rates = [learning_rate(config, step) for step in (1, 10, 100)]
        assert rates == pytest.approx([peak / 10, peak, peak / 10])
    assert resolve_chain(["+stage=hd4", "stages.hd2.optim.warmup=0.3"]).stages[0].optim.schedule_over == "stage"


@pytest.mark.parametrize(("tokens", "batch", "warmup"), [(1e8, 32, 39), (1e10, 256, 477), (1e12, 1024, 2000)])
def test_a_real_budget_gets_a_real_batch_on_any_number_of_ranks(tokens, batch, warmup, monkeypatch):
    for ranks in (1, 64):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        config = resolve_chain(["+stage=hd4", "model=qwen3-8b", f"train.tokens={tokens}"]).stages[0]
        assert (config.data.seq_len, config.train.global_batch, config.warmup_steps) == (4096, batch, warmup)


def test_other_keys_can_refer_to_what_is_chosen():
    keys = ["+stage=hd1", "model=qwen3-8b", "train.tokens=1e10", "custom.length=${data.seq_len}"]
    assert resolve_chain(keys).stages[0].custom == {"length": 4096}


def test_jobs_have_the_stages_of_the_whole_chain():
    command = ["+stage=hd4", "stage.tokens=1e6", "cluster=cpu"]
    whole = resolve_chain(command).stages
    assert "run.until=hd2" in plan_run(command, None).jobs[1].script
    own = resolve_chain([*command, "run.until=hd2"]).stages
    assert [(config.chain, config.optim) for config in own] == [(config.chain, config.optim) for config in whole[:2]]


def test_a_dry_run_finds_missing_weights_and_endless_repeats(corpus, tmp_path):
    save_byte_base(tmp_path / "base")
    command = ["submit", "--dry-run", "cluster=cpu", "+stage=hd4", "init.checkpoint=base", f"data.train={corpus}"]
    said = hdtrain(*command).err
    assert "Chosen for this job: data.seq_len=" in said and "train.epochs=1 of data.train" in said and "about" in said
    assert said.count("Tokenising") == 1
    assert f"would read {corpus} about" in refusal(*command, "train.tokens=5e10")
    small = write_jsonl(tmp_path / "small.jsonl", [{"text": "rare"}] * 4)
    assert f"would read {small} about" in refusal(*command, f"data.train=[0.5,{corpus},0.5,{small}]")
    hdtrain(*command, "train.epochs=500")
    (tmp_path / "base/model.safetensors").unlink()
    assert refusal(*command).startswith("init.checkpoint: ")
    assert not (tmp_path / "runs").exists()
