"""TRL's trainers on exports, and hdtrain on what they save."""

import json
import re
from itertools import takewhile

import pytest
import torch
import transformers

import hdtrain as api
from tests.post_training.support import IDS, MAIN, make_trainer, train_and_check
from tests.post_training.two_ranks import TRAINERS
from tests.support.cases import assert_passed
from tests.support.commands import hdtrain, python, refusal, scores, torchrun, write_jsonl
from tests.support.hf import greedy_without_cache, logprobs


def cases():
    for kind in MAIN:
        for name in TRAINERS:
            for lora in (False, True):
                is_quick = (MAIN.index(kind) + TRAINERS.index(name)) % 3 == lora
                yield pytest.param(kind, name, lora, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("kind", "name", "lora"), list(cases()))
def test_it_trains_and_what_it_saves_opens_again(kind, name, lora, export_of, tmp_path):
    trainer, saved = make_trainer(name, export_of(kind), tmp_path / "run", lora), tmp_path / "saved"
    train_and_check(trainer)
    trainer.save_model(saved)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval().float()
    documents = write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": IDS}])
    if name == "Reward":
        again = transformers.AutoModelForSequenceClassification.from_pretrained(
            saved, trust_remote_code=True, num_labels=1
        )
        torch.testing.assert_close(again(torch.tensor([IDS])).logits, model(torch.tensor([IDS])).logits)
        if lora or kind == "dense":  # with a head, from the base or tied
            assert scores(saved, documents) != scores(export_of(kind), documents)
        else:
            assert "is a classifier" in refusal("score", saved, documents)
        return

    torch.testing.assert_close(torch.tensor(scores(saved, documents)[0]), logprobs(model, IDS), atol=1e-4, rtol=0)
    (completion,) = api.load(saved).generate([IDS], max_new_tokens=4)
    expected = greedy_without_cache(model, IDS, 4)
    assert completion.token_ids == list(takewhile(lambda token: token != model.config.eos_token_id, expected))
    if not lora:
        before, after = (json.loads((each / "config.json").read_text()) for each in (export_of(kind), saved))
        assert after["architectures"] == before["architectures"] and after["auto_map"] == before["auto_map"]
    if name == "SFT":
        run = f"init.checkpoint={saved}", f"data.train={documents}", f"run.dir={tmp_path}/on", "data.valid_fraction=0"
        hdtrain("train", "+stage=hd4", *run, "train.steps=1", "optim.lr=0", "data.seq_len=16", "train.peak_tflops=1")
        assert scores(tmp_path / "on/hd4", documents) == scores(saved, documents)


@pytest.mark.parametrize("kind", MAIN)
def test_the_loss_of_packed_sft_is_the_trainers(kind, export_of, tmp_path):
    """TRL applies the head itself, and packs by positions."""
    settings = {"bf16": False, "padding_free": True, "max_length": None, "router_aux_loss_coef": 0.0}
    trainer = make_trainer("SFT", export_of(kind), tmp_path, False, completion_only_loss=False, **settings)
    records = [trainer.train_dataset[at] for at in (0, 9, 18)]
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(records))
    documents = write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": each["input_ids"]} for each in records])
    expected = -torch.tensor([value for each in scores(export_of(kind), documents) for value in each]).mean()
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)


@pytest.mark.long
def test_two_ranks_through_accelerate(export_of, tmp_path):
    exports = [f"{kind}={export_of(kind)}" for kind in MAIN]
    outcome = torchrun(2, "-m", "tests.post_training.two_ranks", tmp_path, *exports, check=False)
    for case in (f"{kind}-{name}-{lora}" for kind in MAIN for name in TRAINERS for lora in (False, True)):
        assert_passed(case, tmp_path, outcome)


@pytest.mark.long
def test_the_reward_rises_in_the_example(tmp_path):
    """A model that names any of the three digits is right 38.5% of the time."""
    before, after = re.search(r"from (\S+) to (\S+)$", python("examples/grpo.py", tmp_path).out).groups()
    assert float(before) < 0.45 and float(after) > 0.8
