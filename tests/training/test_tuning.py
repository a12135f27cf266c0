"""Tuning changes what it should, and no more."""

import shutil

import pytest
import torch
import transformers

from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.run.chain import resolve_chain
from hdtrain.stored import open_model
from tests.families.cases import hf_config
from tests.support.chats import write_chats
from tests.support.commands import hdtrain, refusal, saved_tensors, scores, small_run, write_jsonl
from tests.support.sabotage import EXPERT_BIAS, assert_same_run

BIAS, END = "layers.1.expert_bias", load_tokenizer("bytes").eos_id


def tuning(base, folder, *overrides):
    chats = write_chats(folder, [(question, "yes") for question in "abcd"])
    sizes = "data.seq_len=16", "train.global_batch=2", "data.valid_fraction=0", "train.peak_tflops=1"
    return f"init.checkpoint={base}", f"run.dir={folder}/run", *chats, *sizes, *overrides


def with_an_untrained_end(folder, *, tied):
    torch.manual_seed(0)
    config = hf_config("llama", vocab_size=END + 40, tie_word_embeddings=tied, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[END:] = model.lm_head.weight.data[END] + 1e-5 * torch.randn(40, config.hidden_size)
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_lora_learns_an_end_token_that_the_base_never_trained(tied, tmp_path):
    base = with_an_untrained_end(tmp_path / "base", tied=tied)
    hdtrain("train", *tuning(base, tmp_path, "+stage=sft", "lora.rank=4", "optim.lr=3e-2", "train.steps=40"))
    hdtrain("export", tmp_path / "run/sft", tmp_path / "export", "--no-check")
    documents = write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": [*b"u:a", END, *b"a:yes", END]}])
    assert scores(tmp_path / "export", documents)[0][-1] > -0.5  # among 40 equal rows it would be below -3.6


@pytest.mark.parametrize(("tied", "key"), [(False, "head"), (True, "embedding.0")])
def test_a_taught_token_that_was_never_trained_alone_gets_a_row_of_its_own_and_only_once(tied, key, tmp_path):
    base = with_an_untrained_end(tmp_path / "base", tied=tied)
    before = transformers.AutoModelForCausalLM.from_pretrained(base).lm_head.weight.detach()
    for steps in (1, 2):
        hdtrain("train", *tuning(base, tmp_path, "+stage=sft", "optim.lr=1e-9", f"train.steps={steps}"))
        moved = (saved_tensors(tmp_path / "run/sft")[key] - before).norm(dim=1)
        assert (moved > 1e-5).nonzero().flatten().tolist() == [END]
        unit = (before - before.mean(0)).norm(dim=1).median().item()
        assert moved[END].item() == pytest.approx(0.5 * unit, rel=1e-3)


@pytest.mark.parametrize(
    ("tied", "key"),
    [(True, "optim.frozen=[embeddings]"), (False, "optim.frozen=[head]"), (False, "lora.train_head=false")],
)
def test_a_frozen_head_that_cannot_learn_it_is_refused(tied, key, tmp_path):
    base = with_an_untrained_end(tmp_path / "base", tied=tied)
    message = refusal("train", *tuning(base, tmp_path, "+stage=sft", "lora.rank=4", "train.steps=1", key))
    assert "cannot tell that token from 39 others" in message and key.partition("=")[0] in message


def test_so_is_one_that_cannot_learn_an_added_token_which_is_not_special(tmp_path):
    base = with_an_untrained_end(tmp_path / "base", tied=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model.lm_head.weight.data[END] *= -1
    tokenizer.add_tokens(["yes"])
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    message = refusal("train", *tuning(base, tmp_path, "+stage=sft", "train.steps=1", "optim.frozen=[head]"))
    assert "The answers have yes" in message and "from 38 others" in message


@pytest.fixture(scope="module")
def base(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("base")
    hdtrain("train", *small_run(folder, corpus, "+stage=hd1", "train.steps=2", *EXPERT_BIAS))
    return folder / "hd1"


def test_sft_leaves_the_bias_and_pretraining_on_from_it_does_not(base, tmp_path, corpus):
    hdtrain("train", *tuning(base, tmp_path, "+stage=sft", "train.steps=2", "optim.frozen=[head]"))
    before, after = saved_tensors(base), saved_tensors(tmp_path / "run/sft")
    assert before[BIAS].any() and torch.equal(after[BIAS], before[BIAS])
    assert not torch.equal(after["layers.1.router"], before["layers.1.router"])
    child = "+stage=hd2", f"init.checkpoint={tmp_path}/run/sft", f"run.dir={tmp_path}/on", f"data.train={corpus}"
    assert resolve_chain(child).stages[-1].model.moe.bias_rate == open_model(str(base)).model.moe.bias_rate > 0


@pytest.mark.parametrize("keys", [["+stage=distill"], ["+stage=long"], ["+stage=hd4", "data.chat=true"]])
def test_no_tuning_stage_moves_the_bias(keys, base, tmp_path):
    stages = resolve_chain(tuning(base, tmp_path, *keys, "train.steps=2"), text="unread").stages
    assert {config.model.moe.bias_rate for config in stages} == {0}


def test_a_run_that_began_with_a_moving_bias_goes_on_so(base, tmp_path):
    run = tuning(base, tmp_path, "+stage=sft", "train.steps=2", "checkpoint.every=1")
    hdtrain("train", *run, "model.moe.bias_rate=0.001")
    assert not torch.equal(saved_tensors(tmp_path / "run/sft")[BIAS], saved_tensors(base)[BIAS])
    shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/sft/step_0000002")
    hdtrain("train", *run, f"run.dir={tmp_path}/resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "run")
