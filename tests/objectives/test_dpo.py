import json
import math
import re

import datasets
import pytest
import torch

from hdtrain.data.chat.preferences import PairEncoder
from hdtrain.data.sample import NO_TARGET
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError
from tests.data.chat.test_pretokenised import as_sentencepiece
from tests.data.support import read_chats, stage_data
from tests.objectives.support import gradients_by_our_names, one_step
from tests.support.chats import BYTE_TEMPLATE, conversation, train_tokenizer
from tests.support.commands import hdtrain, metrics, refusal, saved_tensors, small_run, write_jsonl
from tests.support.hf import save_random_model
from tests.support.models import assert_same_tensors
from tests.support.sabotage import EXPERT_BIAS

TEMPLATE = (
    "{{ bos_token }}{{ motto }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEXTS = [("the cat", " and then", " more</s>"), ("<|start|>a?", " 中文 😀", " the"), ("a assist", "ant more", "s")]


def turns(prompt, answer):
    return conversation("a?", "more", prompt.replace("<|start|>", ""), answer.removesuffix("</s>"))


FORMS = {
    "text": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TEXTS],
    "text with the prompt inside": [{"chosen": p + c, "rejected": p + r} for p, c, r in TEXTS],
    "messages": [
        {"prompt": turns(p, c)[:-1], "chosen": turns(p, c)[-1:], "rejected": turns(p, r)[-1:]}
        | {"chat_template_kwargs": {"motto": "the"}}
        for p, c, r in TEXTS
    ],
    "messages with the prompt inside": [{"chosen": turns(p, c), "rejected": turns(p, r)} for p, c, r in TEXTS],
}


@pytest.mark.parametrize("form", FORMS)
def test_loss_rewards_and_gradients_are_trls(form, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import trl

    _, tokenizer = train_tokenizer(tmp_path / "policy", "byte-level")
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "policy")
    policy = save_random_model(tmp_path / "policy", "qwen3", vocab_size=len(tokenizer))
    reference = save_random_model(tmp_path / "reference", "llama", vocab_size=len(tokenizer))
    line, gradients = one_step(
        tmp_path,
        *("+stage=dpo", f"init.checkpoint={tmp_path}/policy", f"train.reference={tmp_path}/reference"),
        *("dpo.beta=0.3", "data.seq_len=512", "train.global_batch=1"),
        data=FORMS[form],
    )

    settings = trl.DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, report_to="none")
    records = datasets.Dataset.from_list(FORMS[form])
    trainer = trl.DPOTrainer(policy, reference, settings, train_dataset=records, processing_class=tokenizer)
    expected = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert abs(expected.item() - math.log(2)) > 0.01
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in (("accuracy", "accuracies"), ("chosen_reward", "chosen"), ("rejected_reward", "rejected")):
        assert line[f"objective/{ours}"] == pytest.approx(trainer._metrics["train"][f"rewards/{theirs}"][0], abs=1e-5)
    assert_same_tensors(gradients, gradients_by_our_names(policy, tmp_path), 1e-5)


def read_pairs(folder, records, *overrides):
    keys = "data.pairs=true", "data.valid_fraction=0", f"data.train={write_jsonl(folder / 'a.jsonl', records)}"
    tokenizer = load_tokenizer("bytes").with_chat_template(BYTE_TEMPLATE)
    return stage_data(folder / "run", *keys, *overrides, tokenizer=tokenizer)


def test_a_pair_that_is_too_long_is_a_bad_record(tmp_path):
    records = [{"prompt": "ppp", "chosen": "c" * size, "rejected": "rrrrr"} for size in (7, 8)]
    records.insert(0, records[1] | {"split": "test"})
    with pytest.raises(UserError, match=r"1 of 2 pairs are longer than data.seq_len=20. The first is .*jsonl, line 3,"):
        read_pairs(tmp_path, records, "data.seq_len=20")
    samples = read_pairs(tmp_path, records, "data.seq_len=20", "data.skip_bad_records=true").blend({}).take(3)
    assert [sample.document_lengths for sample in samples] == [[11, 9]] * 3


def test_texts_of_one_file_are_all_plain_or_all_conversations(tmp_path):
    def read(*notes):
        records = [{"prompt": "q", "chosen": "a", "rejected": "b"} | each for each in notes]
        return read_chats(write_jsonl(tmp_path / "a.jsonl", records), BYTE_TEMPLATE, PairEncoder)[0]

    notes = {}, {"system": ""}, {"system": None}, {"system": math.nan}, {"response": "a", "rationale": "b is rude"}
    assert read(*notes) == ["q⟦a<|endoftext|>⟧q⟦b<|endoftext|>⟧"] * 5
    *others, last = read(*notes, {"system": "kind"})
    assert others == read({"prompt": conversation("q")}) * 5 and last.count("s:kind") == 2


def test_texts_that_begin_with_their_prompt_may_have_notes(tmp_path):
    record = {"chosen": "Human: Hi Assistant: Yes", "rejected": "Human: Hi Assistant: No", "subset": "helpful"}
    (example,), _ = read_chats(write_jsonl(tmp_path / "a.jsonl", [record]), BYTE_TEMPLATE, PairEncoder)
    assert re.findall("⟦(.*?)<", example) == [" Yes", " No"]


def test_only_the_assistants_turns_of_a_side_are_scored(tmp_path):
    record = {"chosen": conversation("q", "A", "next", "B"), "rejected": conversation("q", "C")}
    (sample,) = read_pairs(tmp_path, [record], "data.seq_len=64").blend({}).take(1)
    assert sample.document_lengths == [19, 8]
    assert sample.targets[sample.targets != NO_TARGET].tolist() == [65, 256, 66, 256, 67, 256]


def test_a_text_gets_no_second_start_or_end_token(tmp_path):
    tokenizer = as_sentencepiece("the cat sat\n")
    tokenizer = Tokenizer(tokenizer.files | {"tokenizer_config.json": b'{"eos_token": "</s>"}'})
    records = [{"prompt": start + "the", "chosen": " cat</s>\n", "rejected": " sat"} for start in ("", "<s>")]
    examples, _ = read_chats(write_jsonl(tmp_path / "a.jsonl", records), tokenizer, PairEncoder)
    assert [re.findall("</?s>", example) for example in examples] == [["<s>", "</s>"] * 2] * 2


def test_other_common_forms_give_the_same_tokens(tmp_path):
    (question, good), (_, bad) = conversation("q", "a"), conversation("q", "b")
    records = [
        {"prompt": [question], "chosen": [good], "rejected": [bad]},
        {"prompt": "q", "chosen": [question, good], "rejected": [question, bad]},
        {"prompt": "q", "chosen": [good], "rejected": [bad]},
        {"prompt": [question], "chosen": "a", "rejected": "b"},
        {"prompt": json.dumps([question]), "chosen": json.dumps([good]), "rejected": json.dumps([bad])},
    ]
    first, *others = (read_pairs(tmp_path, [record], "data.seq_len=64").blend({}).take(1)[0] for record in records)
    for other in others:
        assert (other.tokens == first.tokens).all() and (other.targets == first.targets).all()


@pytest.fixture(scope="module")
def base(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("base")
    hdtrain("train", "+stage=hd2", *small_run(folder, corpus, *EXPERT_BIAS, "train.steps=2"))
    return folder / "hd2"


def test_streams_learn_a_preference_and_their_expert_bias_stays(tmp_path, base):
    pairs = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"{n}:", "chosen": "yes", "rejected": "no"} for n in range(60)]
    )
    run = small_run(tmp_path / "run", pairs, "+stage=dpo", f"init.checkpoint={base}", "train.steps=4", "optim.lr=0.003")
    shown = hdtrain("preview", *run).out
    assert "60 pairs" in shown and "pair 1, chosen" in shown and "pair 1, rejected" in shown and ":⟦no" in shown
    hdtrain("train", *run)
    first, *_, last = metrics(tmp_path / "run/dpo")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["valid_objective/accuracy"] == 1 and last["valid_objective"] < math.log(2)  # each margin is above 0
    detail = json.loads((tmp_path / "run/dpo/validation.jsonl").read_text().splitlines()[-1])
    assert sum(detail["targets"]) == 6 * len("yes" + "$")
    before, after = (saved_tensors(model)["layers.1.expert_bias"] for model in (base, tmp_path / "run/dpo"))
    assert before.any() and torch.equal(before, after)
    verdict = hdtrain("trial", *run, f"run.dir={tmp_path}/trial", "train.steps=2", "--arm", "tight", "dpo.beta=1").out
    assert "tight against n2" in verdict and "; accuracy " in verdict and "of the chosen answers" in verdict


@pytest.mark.parametrize(
    ("record", "override", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "", 'line 1: a preference pair has "prompt", "chosen" and "rejected"'),
        ({"chosen": "The smith", "rejected": "That smith"}, "", 'it has no "prompt"'),
        ({"task": "Say who", "chosen": "The smith", "rejected": "The cook"}, "", 'it has no "prompt" (found ["task"'),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "", "are the same"),
        ({"prompt": "a", "chosen": 1, "rejected": 0}, "", '"chosen" is 1, neither text nor messages'),
        (FORMS["messages"][0], "", "Set data.chat_template"),
        (FORMS["text"][0], "train.objective=next_token", "would learn the rejected answers"),
        (FORMS["text"][0], "data.pairs=false", "DPO reads preference pairs"),
        (FORMS["text"][0], "+stage=hd4", "preference pairs are read by +stage=dpo"),
    ],
)
def test_mistakes(record, override, message, tmp_path, base):
    run = small_run(tmp_path, write_jsonl(tmp_path / "a.jsonl", [record]), "+stage=dpo", f"init.checkpoint={base}")
    assert message in refusal("train", *run, *override.split())
