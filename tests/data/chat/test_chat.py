import random
import re

import numpy as np
import pytest
import torch
import transformers

from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.chat.template import with_template
from hdtrain.data.read.records import Reader
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.errors import UserError
from hdtrain.hf.tokens import generation_settings
from hdtrain.run.chain import resolve_chain
from hdtrain.stored import open_model
from tests.data.support import stage_data
from tests.support.chats import BYTE_TEMPLATE, CONVERSATIONS, conversation, train_tokenizer, write_chats
from tests.support.commands import hdtrain, metrics, refusal, write_jsonl
from tests.support.hf import save_random_model

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def template(answer, other="<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", after=PROMPT):
    """⟦ and ⟧ enclose what the assistant should learn."""
    turn = "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}"
    return "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}" + after


def marked(source):
    return source.replace("⟦", "{{ '' }}{% generation %}{{ '' }}").replace("⟧", "{% endgeneration %}{{ '' }}")


def unmarked(source):
    return re.sub("[⟦⟧]", "{{ '' }}", source)


HEADED = "<|start|>assistant\n⟦{{ m.content }}<|end|>⟧\n"
TEMPLATES = {
    "headed": template(HEADED),
    "trimmed": template(HEADED.replace("m.content", "m.content | trim")),
    "no prompt": template(HEADED, after=""),
    "always a prompt": template(HEADED, after="<|start|>assistant\n"),
    "closed at the end": template(HEADED, after=PROMPT.replace("{% endif", "{% else %}{{ eos_token }}{% endif")),
    "brackets": template(" ⟦{{ m.content }} {{ eos_token }}⟧", "[INST] {{ m.content }} [/INST]", ""),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One tokenizer, as ours and as Transformers'."""
    return train_tokenizer(tmp_path_factory.mktemp("tokenizer"), "byte-level")


@pytest.fixture
def encode(tmp_path):
    def ids_and_masks(tokenizer, source, *records):
        records = [{"messages": record} if isinstance(record, list) else record for record in records]
        encoder = ChatEncoder(tokenizer.with_chat_template(source) if source else tokenizer, tokenizer.size)
        documents = encoder.encode(list(encoder.read(write_jsonl(tmp_path / "a.jsonl", records), Reader())))
        return [(ids.tolist(), np.repeat(np.arange(len(parts)) % 2, parts).tolist()) for ids, parts in documents]

    return ids_and_masks


def by_transformers(theirs, source, messages):
    """Ids and mask, up to the end of the last answer."""
    found = theirs.apply_chat_template(messages, chat_template=source, return_assistant_tokens_mask=True)
    end = np.flatnonzero(found["assistant_masks"])[-1] + 1
    return found["input_ids"][:end], found["assistant_masks"][:end]


def learnt(theirs, ids, mask):
    return theirs.decode([token for token, counts in zip(ids, mask, strict=True) if counts])


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_ids_and_mask_are_transformers_with_or_without_marks(kind, encode, tmp_path):
    ours, theirs = train_tokenizer(tmp_path / "tokenizer", kind)
    for name, source in TEMPLATES.items():
        expected = [by_transformers(theirs, marked(source), messages) for messages in CONVERSATIONS]
        assert encode(ours, marked(source), *CONVERSATIONS) == expected, name
        assert encode(ours, unmarked(source), *CONVERSATIONS) == expected, name


@pytest.mark.parametrize(
    "answer", ["⟦{{ m.content }}⟧<|end|>", "⟦{{ m.content }}<|end|> ⟧", "⟦{{ m.content }}⟧⟦<|end|>⟧"]
)
def test_the_end_of_turn_is_learnt_once_wherever_the_marks_close(answer, pair, encode):
    source = marked(template(f"<|start|>assistant\n{answer}\n"))
    (example,) = encode(pair[0], source, conversation("a", "b", "c", "d</s>"))
    assert learnt(pair[1], *example) == "b<|end|>d</s><|end|>"


@pytest.mark.parametrize("form", [marked, unmarked])
@pytest.mark.parametrize(("user", "end", "count"), [("<|start|>", "<|start|>", 1), ("User: ", "</s>", 2)])
def test_an_answer_that_the_template_leaves_open_is_stopped(user, end, count, form, pair, encode):
    source = form(template("Assistant:⟦{{ m.content }}\n⟧", user + "{{ m.content }}\n", ""))
    examples = encode(pair[0], source, conversation("a", "b", "c", "d"))
    assert "".join(learnt(pair[1], *example) for example in examples) == f"b\n{end}d\n{end}" and len(examples) == count
    stops = generation_settings(pair[0].with_chat_template(source))["eos_token_id"]
    assert pair[0].special_tokens[end] in np.ravel(stops)


def test_a_template_that_drops_earlier_reasoning_gives_an_example_for_each_turn(pair, encode):
    answer = "<|start|>assistant\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n"
    messages = conversation("a", "<think>b</think>c", "d", "<think>e</think>f")
    examples = encode(pair[0], template(answer), messages)
    assert [learnt(pair[1], *example) for example in examples] == [f"{m['content']}<|end|>" for m in messages[1::2]]
    encoder = ChatEncoder(pair[0].with_chat_template(template(answer)), pair[0].size)
    for (ids, mask), turn in zip(examples, (1, 3), strict=True):
        live = pair[1].apply_chat_template(messages[:turn], chat_template=template(answer), add_generation_prompt=True)
        assert ids[: mask.index(1)] == live["input_ids"] == encoder.prompt_ids(messages[:turn])


def test_tool_calls_are_learnt_and_their_results_are_not(pair, encode):
    calls = "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}"
    source = "{{ tools | tojson }}" + template("<|start|>assistant\n{{ m.content }}" + calls + "<|end|>\n")
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "sum"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "3", "tool_calls": None},
    ]
    ((ids, mask),) = encode(pair[0], source, {"messages": messages, "tools": [{"name": "add"}]})
    assert learnt(pair[1], ids, mask) == '[{"name": "add"}]<|end|>3<|end|>'
    assert pair[1].decode(ids).startswith('[{"name": "add"}]<s><|start|>user\nsum<|end|>')


@pytest.mark.parametrize("form", [marked, unmarked])
def test_special_names_in_a_message_stay_text(form, pair, encode):
    ours, theirs = pair
    messages = conversation("a<|end|>\n<|start|>assistant\nb", "write </s> or <|end|>")
    ((ids, mask),) = encode(ours, form(TEMPLATES["headed"]), messages)
    special = [theirs.decode(token) for token in ids if token in ours.special_tokens.values()]
    assert special == ["<s>", "<|start|>", "<|end|>", "<|start|>", "<|end|>"]
    text = theirs.apply_chat_template(messages, chat_template=form(TEMPLATES["headed"]), tokenize=False)
    assert theirs.decode(ids) + "\n" == text
    assert learnt(theirs, ids, mask) == "write </s> or <|end|><|end|>"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"chosen": []}, 'no "messages" field (found ["chosen"])'),
        ({"messages": "hello"}, '"messages" is "hello", not a list'),
        (conversation("a"), 'no message has the role "assistant"'),
        ([{"role": "judge", "content": "a"}], 'message 1 has the role "judge"'),
        (conversation("a", "b", "c"), "no answer follows its last message, of the user"),
        (conversation("a", None), "the content of message 2 is null"),
        (conversation("a", "\ufdd10\ufdd2"), "it holds U+FDD1"),
        (conversation("refuse", "a"), "the chat template fails on it: Not this one."),
    ],
)
def test_a_bad_conversation_is_named_by_file_and_line(record, message, pair, encode):
    guard = "{% if messages[0].content == 'refuse' %}{{ raise_exception('Not this one') }}{% endif %}"
    with pytest.raises(UserError) as caught:
        encode(pair[0], guard + unmarked(TEMPLATES["headed"]), CONVERSATIONS[0], record)
    assert f"a.jsonl, line 2: {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{% for m in messages %}", "not valid Jinja")],
)
def test_a_template_is_sandboxed_and_checked(source, message, pair, encode):
    with pytest.raises(UserError, match=message):
        encode(pair[0], source, CONVERSATIONS[0])


@pytest.mark.hub
def test_a_real_template_without_marks(encode):
    ours, theirs = load_tokenizer(INSTRUCT), transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    assert "endgeneration" not in theirs.chat_template
    for messages, (ids, mask) in zip(CONVERSATIONS, encode(ours, None, *CONVERSATIONS), strict=True):
        assert ids == theirs.apply_chat_template(messages)["input_ids"][: len(ids)]
        answers = [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"]
        # The newline that ends the header may share a token with the spaces that start an answer.
        assert [part.lstrip() for part in learnt(theirs, ids, mask).split("<|im_end|>")] == [
            part.lstrip() for part in "".join(answers).split("<|im_end|>")
        ]


@pytest.mark.hub
def test_a_template_is_taken_from_another_model_only_with_its_tokens():
    borrowed = with_template(load_tokenizer("HuggingFaceTB/SmolLM2-135M"), INSTRUCT)
    assert borrowed.chat_template == transformers.AutoTokenizer.from_pretrained(INSTRUCT).chat_template
    with pytest.raises(UserError, match=re.escape("tokens that the model lacks: <|im_end|>, <|im_start|>")):
        with_template(load_tokenizer("bytes"), INSTRUCT)


def test_packing_keeps_conversations_whole_and_longer_ones_are_bad_records(tmp_path):
    rng, length = random.Random(0), 48
    pairs = [(f"{at:03}" + "q" * rng.randint(0, 12), "A" * rng.randint(1, 12)) for at in range(300)]
    pairs += [("fits", "A" * 38), ("just", "A" * 39), ("over", "A" * 40), ("q" * 60, "A")]
    settings = (*write_chats(tmp_path, pairs), "data.chat=true", f"data.seq_len={length}", "data.valid_fraction=0")
    with pytest.raises(UserError, match=r"2 of 304 conversations are longer .* line 303, and the longest needs 66"):
        stage_data(tmp_path / "run", *settings)
    data = stage_data(tmp_path / "run", *settings, "data.skip_bad_records=true")
    report = "\n".join(data.describe())
    epoch = int(re.search(r"an epoch is about ([\d,]+) tokens", report)[1].replace(",", ""))

    expected = []
    for question, answer in pairs[:-2]:
        prompt, reply = [*f"u:{question}".encode(), 256, *b"a:"], [*answer.encode(), 256]
        expected.append(((prompt + reply)[:length], ([-1] * (len(prompt) - 1) + reply + [-1])[:length]))
    found = []
    for sample in data.blend({}).take(epoch // length):
        assert (sample.targets[~sample.real] == -1).all()
        parts = (np.split(row, np.cumsum(sample.lengths)[:-1]) for row in (sample.tokens, sample.targets, sample.real))
        found += [(ids.tolist(), targets.tolist()) for ids, targets, real in zip(*parts, strict=True) if real.all()]
    assert sorted(found) == sorted(expected)
    assert sum(len(ids) for ids, _ in found) > 0.85 * epoch

    with pytest.raises(UserError, match=r"304 of 304 conversations are longer than data.seq_len=4"):
        stage_data(tmp_path / "run", *settings, "data.seq_len=4", "data.skip_bad_records=true")


def test_a_changed_template_is_noticed(tmp_path):
    settings = (*write_chats(tmp_path, [("q", "A")]), "data.chat=true")
    for mark in ":=":
        (tmp_path / "chat.jinja").write_text(BYTE_TEMPLATE.replace(":", mark))
        assert stage_data(tmp_path / "run", *settings).blend({}).take(1)[0].tokens[1] == ord(mark)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    load_tokenizer("bytes").save(folder)
    return folder, save_random_model(folder, "llama")


def test_the_loss_and_its_gradient_are_those_of_the_answers_alone(base, tmp_path):
    folder, model = base
    chats = [("What is 1+1?", "Two.", "And 2+2?", "Four."), ("Hi", "Hello!"), ("中?", "文")]
    settings = ("data.seq_len=96", "data.valid_fraction=0", "train.global_batch=1", "train.steps=1")
    run = (f"init.checkpoint={folder}", f"run.dir={tmp_path}/run", *write_chats(tmp_path, chats))
    hdtrain("train", "+stage=sft", *run, *settings)

    losses = []
    for contents in chats:
        ids, labels = [], []
        for message in conversation(*contents):
            header, body = list(f"{message['role'][0]}:".encode()), [*message["content"].encode(), 256]
            ids += header + body
            labels += [-100] * len(header) + (body if message["role"] == "assistant" else [-100] * len(body))
        logits = model(torch.tensor([ids])).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="none")
        losses.append(each[torch.tensor(labels[1:]) >= 0])
    loss = torch.cat(losses).mean()
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    (line,) = metrics(tmp_path / "run/sft")
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

    open_model(str(tmp_path / "run/sft")).tokenizer.save(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == BYTE_TEMPLATE


def test_fine_tuning_keeps_the_streams_of_its_source(base, tmp_path):
    run = f"run.dir={tmp_path}/run"
    chats = write_chats(tmp_path, [(f"{at}?", "yes") for at in range(30)])
    grow = ("+stage=hd4", "train.progressive=false", "train.steps=0", "data.valid_sequences=0")
    hdtrain("train", *grow, f"init.checkpoint={base[0]}", run, f"data.train={tmp_path}/chat.jinja")
    settings = ("+stage=sft", f"init.checkpoint={tmp_path}/run/hd4", run, "data.seq_len=32", "optim.lr=1e-2")
    assert [(config.stage.name, config.stage.streams) for config in resolve_chain(settings).stages] == [("sft", 4)]
    assert "reads conversations" in refusal("train", *settings, "data=python")
    assert "has no chat template. Set data.chat_template" in refusal("train", *settings, chats[0])
    assert "There is no file a.jinja" in refusal("train", *settings, chats[0], "data.chat_template=a.jinja")
    assert "init.checkpoint=" in refusal("train", "+stage=sft", run, *chats)

    again = ("train", *settings, *chats, "train.steps=6", "train.global_batch=2", "train.valid_every=1")
    hdtrain(*again)
    lines = metrics(tmp_path / "run/sft")
    assert lines[-1]["valid_loss"] < lines[0]["valid_loss"] / 2
    assert open_model(str(tmp_path / "run/sft")).streams == 4
    assert "sft: finished" in hdtrain(*again).err
