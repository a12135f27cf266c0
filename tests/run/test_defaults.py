"""Runs that leave their keys open: what they keep on a resume, and when "Done" may be said."""

import shutil
from pathlib import Path

import pytest

from hdtrain.checkpoint.manifest import newest_manifest
from hdtrain.run.chain import resolve_chain
from hdtrain.stored import open_model
from tests.support.chats import conversation
from tests.support.commands import hdtrain, metrics, refusal, write_jsonl
from tests.support.hf import save_byte_base
from tests.support.prose import prose

QUICK = ("init.checkpoint=base", "train.peak_tflops=1")
TEXT = (*QUICK, "data.train=a.jsonl")
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def write_text(characters=1500, name="a.jsonl"):
    write_jsonl(Path(name), [{"text": line} for line in prose(characters).splitlines() if line])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_base(tmp_path / "base")
    write_text()


def column(run, key, *stages):
    return [line.get(key) for stage in stages for line in metrics(Path(run, stage))]


def rates(run, *stages):
    totals = column(run, "total_tokens", *stages)
    return list(zip(totals, column(run, "lr", *stages), strict=True))


def test_a_chain_matches_its_baseline_through_stops_growth_and_extension():
    hdtrain("train", "+stage=hd1", *TEXT, "run.dir=one")
    said = hdtrain("train", "+stage=hd4", *TEXT, "run.dir=whole", "checkpoint.milestones=[1]").err
    assert "Chosen for this job" in said and "To go are" in said and "matched baseline has the same keys" in said
    assert rates("whole", "hd2", "hd4") == rates("one", "hd1")

    shutil.copytree("whole", "stopped")
    for path in (Path("stopped/hd4"), *sorted(Path("stopped/hd2").glob("step_*"))[1:]):
        shutil.rmtree(path)
    assert "As the run began: data.train=a.jsonl" in hdtrain("train", "+stage=hd2", *QUICK, "run.dir=stopped").err
    hdtrain("train", "+stage=hd4", *QUICK, "run.dir=stopped")
    assert column("stopped", "loss", "hd2", "hd4") == column("whole", "loss", "hd2", "hd4")

    assert "Raise train.tokens or train.epochs" in refusal(
        "train", "+stage=hd8", *TEXT, "run.dir=whole", "train.epochs=1"
    )
    shutil.rmtree("whole/hd2")
    earlier = rates("stopped", "hd2")
    for target, epochs, stages in (("hd4", 1.6, ["hd4"]), ("hd8", 2.5, ["hd4", "hd8"])):
        hdtrain("train", "+stage=hd1", *TEXT, "run.dir=one", f"train.epochs={epochs}")
        said = hdtrain("train", f"+stage={target}", *TEXT, "run.dir=whole", f"train.epochs={epochs}").err
        assert "the learning rate jumps back up" in said
        assert earlier + rates("whole", *stages) == rates("one", "hd1")


def test_a_run_keeps_its_budget_when_its_text_grows_and_grows_by_its_own_measure():
    hdtrain("train", "+stage=hd2", *TEXT, "run.dir=run", "train.epochs=2", "checkpoint.milestones=[1]")
    planned = newest_manifest(Path("run/hd2")).config
    shutil.rmtree(sorted(Path("run/hd2").glob("step_*"))[-1])
    write_text(30_000)
    hdtrain("train", "+stage=hd2", *TEXT, "run.dir=run", "train.epochs=2")
    hdtrain("train", "+stage=hd4", *QUICK, "run.dir=run")
    assert rates("run", "hd2")[-1][0] == planned.steps * planned.step_tokens
    grown = newest_manifest(Path("run/hd4")).config
    assert (grown.data, grown.step_tokens) == (planned.data, planned.step_tokens)
    assert grown.steps == pytest.approx(0.75 * planned.steps, abs=1)


def test_an_expansion_needs_no_text_and_binds_no_later_command():
    hdtrain("train", "+stage=hd2", *QUICK, "run.dir=run", "train.steps=0")
    assert Path("run/hd2/step_0000000/tokenizer").is_dir()
    hdtrain("train", "+stage=hd2", *TEXT, "run.dir=run")
    hdtrain("train", "+stage=hd2", *TEXT, "run.dir=direct")
    assert rates("run", "hd2") == rates("direct", "hd2")


def test_fine_tuning_makes_three_passes_and_cuts_no_conversation():
    Path("chat.jinja").write_text(TEMPLATE)
    write_jsonl(
        Path("chat.jsonl"), [{"messages": conversation(f"{n}?", "yes " * (50 if n == 3 else 2))} for n in range(24)]
    )
    keys = ("+stage=sft", *QUICK, "data.train=chat.jsonl", "data.chat_template=chat.jinja", "run.dir=run")
    said = hdtrain("train", *keys).err
    write_jsonl(Path("valid.jsonl"), [{"messages": conversation("?", "yes " * 100)}])
    assert "data.seq_len=256" in said
    assert resolve_chain([*keys, "run.dir=other", "data.valid=valid.jsonl"]).stages[0].data.seq_len == 512
    assert 3 <= float(said.partition("of the stage, ")[2].split()[0]) < 3.5


def test_only_each_side_of_a_pair_must_fit_the_context():
    def run(name, chosen, rejected):
        write_jsonl(Path(f"{name}.jsonl"), [{"prompt": "q", "chosen": "c" * chosen, "rejected": "r" * rejected}] * 2)
        keys = f"data.train={name}.jsonl", f"run.dir={name}", "model.max_length=48", "train.steps=1"
        return "train", "+stage=dpo", *QUICK, *keys

    assert "data.seq_len=96" in hdtrain(*run("fits", 46, 46)).err
    tuned = open_model("fits/dpo")
    assert tuned.served.max_length == tuned.trained_length == 48
    assert "longer than data.seq_len=48" in refusal(*run("beyond", 47, 1))


def test_a_finished_stage_is_refused_once_an_input_has_changed():
    save_byte_base(Path("teacher"), seed=1)
    command = ("+stage=distill", *TEXT, "distill.teacher=teacher", "run.dir=run", "train.steps=1")
    hdtrain("train", *command)
    hdtrain("train", "+stage=hd2", *TEXT, "init.checkpoint=run/distill", "run.dir=run", "train.steps=1")
    changes = {
        "data.train (a.jsonl)": (lambda: write_text(1600), write_text),
        "init.checkpoint (base)": (lambda: save_byte_base(Path("base"), 2), lambda: save_byte_base(Path("base"))),
        "distill.teacher (teacher)": (lambda: save_byte_base(Path("teacher"), 2), lambda: shutil.rmtree("teacher")),
    }
    for name, (change, undo) in changes.items():
        change()
        assert name in refusal("train", *command) and name in refusal("submit", "--dry-run", "cluster=cpu", *command)
        undo()
        assert "Done" in hdtrain("train", *command).err
    shutil.rmtree("base")
    Path("a.jsonl").unlink()
    assert "Done" in hdtrain("train", *command).err


def test_so_is_an_earlier_stage_with_a_text_of_its_own():
    write_text(900, "b.jsonl")
    command = ("+stage=hd4", *TEXT, "stages.hd2.data.train=b.jsonl", "run.dir=run", "train.steps=1")
    hdtrain("train", *command)
    write_text(1000, "b.jsonl")
    assert "run/hd2 is finished, but the text of data.train (b.jsonl)" in refusal("train", *command)


def test_a_source_that_has_left_a_glob_is_noticed():
    for name, characters in (("a", 1500), ("b", 900)):
        write_text(characters)
        hdtrain("prepare", "a.jsonl", "--tokenizer=base", f"--output=ready/{name}")
    command = ("+stage=hd1", *QUICK, "data.train=ready/*", "run.dir=run", "train.steps=1")
    hdtrain("train", *command)
    for path in Path("ready").glob("b.*"):
        path.unlink()
    assert "has lost a source" in refusal("train", *command)


def test_a_run_keeps_what_its_preset_had_before_a_correction():
    shape = ("model.layers=2", "model.hidden=16", "model.head_dim=4", "model.vocab=257", "model.moe.experts=8")
    command = ["+stage=hd1", "model=qwen3-30b-a3b", *shape, "model.moe.hidden=4", "run.dir=run", "train.steps=0"]
    assert resolve_chain(command).stages[0].model.moe.balance_over == "batch"
    hdtrain("train", *command, "model.moe.balance_over=sequence")
    assert {config.model.moe.balance_over for config in resolve_chain([*command, "+stage=hd2"]).stages} == {"sequence"}


def test_an_unfinished_stage_is_a_base_only_by_its_step():
    hdtrain("train", "+stage=hd1", *TEXT, "run.dir=run", "train.steps=2", "checkpoint.every=1")
    shutil.rmtree("run/hd1/step_0000002")
    command = ("train", "+stage=hd2", *TEXT, "run.dir=next", "train.steps=0")
    assert "is unfinished" in refusal(*command, "init.checkpoint=run/hd1")
    hdtrain(*command, "init.checkpoint=run/hd1/step_0000001")
