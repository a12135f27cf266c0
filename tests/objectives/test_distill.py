import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hdtrain as api
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.model import loss as head
from tests.objectives.support import gradients_by_our_names, one_step
from tests.support.chats import train_tokenizer
from tests.support.commands import hdtrain, metrics, refusal, small_run
from tests.support.hf import load_export, save_byte_model, save_random_model
from tests.support.models import assert_same_tensors

VOCAB = 257
DOCUMENTS = [np.random.RandomState(size).randint(VOCAB, size=size) for size in (13, 1, 7, 30)]


class Documents(api.DataSource):
    def sample(self, index, context):
        return api.pack(DOCUMENTS[:3] if index % 2 else DOCUMENTS[3:], context.seq_len)


@pytest.mark.parametrize(
    ("teacher_kind", "temperature", "share", "fuse"),
    [
        ("wider", 1, 0, "off"),
        ("streams", 2, 0.3, "off"),
        pytest.param("wider", 2, 0.3, "on", marks=pytest.mark.long),
    ],
)
def test_loss_and_gradients_are_those_of_the_kl_in_transformers(
    teacher_kind, temperature, share, fuse, tmp_path, monkeypatch
):
    """The wider teacher also has a more padded vocabulary. The head takes a few rows at a time."""
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 4 * 264 * 10)
    student = save_random_model(tmp_path / "student", "qwen3", vocab_size=VOCAB)
    if teacher_kind == "wider":
        teacher = save_random_model(tmp_path / "teacher", "llama", vocab_size=VOCAB + 23, hidden_size=48)
    else:
        teacher = load_export(save_byte_model(tmp_path / "teacher"))
    line, gradients = one_step(
        tmp_path,
        *("+stage=distill", f"init.checkpoint={tmp_path}/student", f"distill.teacher={tmp_path}/teacher"),
        *(f"distill.temperature={temperature}", f"distill.next_token={share}", f"train.fuse={fuse}"),
        *("data.seq_len=32", "train.global_batch=2", "train.micro_batch=1"),
        data=Documents(),
    )

    kl = next_token = 0
    for ids in map(torch.from_numpy, DOCUMENTS):
        ours, theirs = student(ids[None]).logits[0, :-1], teacher(ids[None]).logits[0, :-1, :VOCAB].detach()
        softened = [(logits.double() / temperature).log_softmax(-1) for logits in (ours, theirs)]
        kl += F.kl_div(*softened, log_target=True, reduction="sum")
        next_token += F.cross_entropy(ours, ids[1:], reduction="sum")
    targets = sum(len(ids) - 1 for ids in DOCUMENTS)
    expected = ((1 - share) * temperature**2 * kl + share * next_token) / targets
    expected.backward()
    found = [line[key] for key in ("loss", "objective/kl", "objective/next_token")]
    assert found == pytest.approx([expected.item(), kl.item() / targets, next_token.item() / targets], rel=1e-5)
    assert_same_tensors(gradients, gradients_by_our_names(student, tmp_path), 1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("trained")
    hdtrain("train", "+stage=hd2", *small_run(folder, corpus, "train.steps=8", "optim.lr=0.01"))
    return folder


def distilling(folder, corpus, trained, *overrides):
    keys = "+stage=distill", f"init.checkpoint={trained}/hd1", f"distill.teacher={trained}/hd2", "train.steps=6"
    return small_run(folder, corpus, *keys, "optim.lr=0.003", *overrides)


def test_two_streams_teach_one_and_every_command_knows(tmp_path, corpus, trained):
    run = distilling(tmp_path / "run", corpus, trained, "train.valid_every=1")
    assert "distill.teacher" in hdtrain("train", *run).err
    lines = metrics(tmp_path / "run/distill")
    assert lines[-1]["valid_objective"] == lines[-1]["valid_objective/kl"] < 0.7 * lines[0]["valid_objective/kl"]
    assert lines[-1]["valid_loss"] == pytest.approx(lines[-1]["valid_objective/next_token"])

    alone = ["train.objective=next_token", "distill.teacher=null"]
    taught, plain = (json.loads(hdtrain("plan", *run, *keys, "--gpus=1", "--json").out) for keys in ([], alone))
    teacher = taught["frozen_model"]
    assert teacher["streams"] == 2 and plain["frozen_model"] is None
    added = taught["stages"][0]["flops"] - plain["stages"][0]["flops"]
    assert added == pytest.approx(teacher["flops_per_token"] * taught["stages"][0]["tokens"])
    weights = [each["layout"]["ranks"][0]["memory"]["weights"] for each in (taught, plain)]
    assert weights[0] - weights[1] == pytest.approx(2 * teacher["parameters"], rel=0.02)
    assert "distill.teacher runs frozen beside it" in hdtrain("plan", *run).out

    hdtrain("report", tmp_path / "run", trained, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "valid_objective/kl" in page.partition("The distill stages")[2]
    verdict = hdtrain("trial", *distilling(tmp_path / "trial", corpus, trained, "train.steps=2")).out
    assert "n1 against no-teacher" in verdict and "; kl " in verdict
    arms = json.loads((tmp_path / "trial/trial.json").read_text())["arms"]
    assert arms[1]["flops_over_control"] > 1.3


def test_a_stage_keeps_its_teacher(tmp_path, corpus, trained):
    run = distilling(tmp_path / "run", corpus, trained)
    hdtrain("train", *run, "train.steps=1")
    assert "has other weights than when" in refusal("train", *run, f"distill.teacher={trained}/hd1")
    assert "trains in another way" in refusal("train", *run, "train.objective=next_token", "distill.teacher=null")
    hdtrain("train", *run, f"distill.teacher={shutil.copytree(trained / 'hd2', tmp_path / 'moved')}")


def test_a_teacher_that_cannot_teach_is_refused_before_training(tmp_path, corpus, trained):
    run = distilling(tmp_path / "run", corpus, trained)
    save_random_model(tmp_path / "small", "llama", vocab_size=100)
    save_random_model(tmp_path / "foreign", "llama", vocab_size=400)
    train_tokenizer(tmp_path / "foreign", "sentencepiece")
    save_random_model(tmp_path / "odd", "llama", vocab_size=400, num_attention_heads=1, num_key_value_heads=1)
    load_tokenizer("bytes").save(tmp_path / "odd")
    for override, message in {
        "distill.teacher=null": "Name it: distill.teacher=MODEL",
        f"distill.teacher={tmp_path}/nowhere": "distill.teacher: ",
        f"distill.teacher={tmp_path}/small": "has 100 ids",
        f"distill.teacher={tmp_path}/foreign": "has another vocabulary",
        "train.objective=next_token": "distill.teacher is set, but train.objective=next_token has no use for it",
        "optim.z_loss=0.1": "optim.z_loss is for the next-token loss",
    }.items():
        assert message in refusal("train", *run, override)
    unfit = refusal("plan", *run, f"distill.teacher={tmp_path}/odd", "parallel.tp=2")
    assert "distill.teacher runs in the trained model's layout" in unfit and "does not divide model.heads (1)" in unfit
    assert not (tmp_path / "run/distill").exists()
