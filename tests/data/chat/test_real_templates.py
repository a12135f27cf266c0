"""Random records under the chat templates that TRL ships. Only the stored tokens are looked at, as text."""

import importlib.util
import json
import random
import re
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.chat.preferences import PairEncoder
from hdtrain.data.read.records import Reader
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError
from hdtrain.hf.tokens import generation_settings
from tests.support.chats import conversation
from tests.support.commands import write_jsonl

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The first of each family is in the quick tier.
FIRSTS = {*{re.match("[a-z]+", name)[0]: name for name in reversed(NAMES)}.values(), "gemma4_v10", "qwen3", "qwen3_6"}
SPECIAL = re.compile(r"<[|｜][^<>\s]*>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def tokenizer_for(name):
    """Bytes, and the template's markers as special tokens. It knows no stop token but its own end of text."""
    source = (FOLDER / f"{name}.jinja").read_text()
    backend = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes").files["tokenizer.json"])
    backend.add_special_tokens(["<s>", *sorted(set(SPECIAL.findall(source)))])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "bos_token": "<s>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Tokenizer({name: text.encode() for name, text in files.items()}).with_chat_template(source)


class RandomRecord:
    """Each piece of text is a word of its own. Its first letter says: l is learnt, c is context, and f may be gone."""

    def __init__(self, rng, *, pair):
        self.rng, self.numbers, self.uses_tools = rng, count(), rng.random() < 0.3
        self.thinks = rng.choice([None, None, "reasoning_content", "thinking", "inline"])
        messages = [self.said(rng.choice(["system", "developer"]))] if rng.random() < 0.3 else []
        self.record = {"system": self.word("c")} if not messages and rng.random() < 0.3 else {}
        for _ in range(rng.randrange(3)):
            messages += [self.said("user"), *self.reply(learnt=not pair and rng.random() < 0.7, marked=not pair)]
        messages.append(self.said("user"))
        if self.uses_tools:
            schema = {"type": "object", "properties": {"key": {"type": "string", "description": self.word("c")}}}
            function = {"name": "look", "description": self.word("c"), "parameters": schema}
            self.record["tools"] = [{"type": "function", "function": function}]
        if rng.random() < 0.4:
            self.record["chat_template_kwargs"] = {"enable_thinking": rng.random() < 0.7}
        if pair:
            self.record |= {rng.choice(["prompt", "question", "messages"]): messages}
            self.record |= {side: self.reply(learnt=True) for side in ("chosen", "rejected")}
        else:
            self.record["messages"] = messages + self.reply(learnt=True)

    def word(self, kind):
        return f"{kind}{next(self.numbers)}word"

    def text(self, kind):
        joint = self.rng.choice([" ", "\n\n", " 流 ", '"'] * 5 + [" </think> ", " <|im_end|> "])
        return self.word("f" if kind == "h" else kind) + joint + self.word("c" if kind == "h" else kind)

    def said(self, role):
        return {"role": role, "content": self.text("c")}

    def answer(self, learnt, marked, content):
        answer = {"role": "assistant", "content": content} | ({"weight": 0} if marked and not learnt else {})
        thought = self.word("l" if learnt else "f")
        if self.thinks == "inline":
            return answer | {"content": f"<think>\n{thought}\n</think>\n\n{content}"}
        return answer | {self.thinks: thought} if self.thinks else answer

    def reply(self, learnt, marked=False):
        turns, kind = [], "l" if learnt else "c"
        if self.uses_tools and self.rng.random() < 0.7:
            calls = [
                {"id": f"call0000{at}", "type": "function", "function": {"name": "look", "arguments": {"key": word}}}
                for at, word in enumerate(self.word(kind) for _ in range(self.rng.choice([1, 1, 2])))
            ]
            turns.append(self.answer(learnt, marked, self.rng.choice(["", self.word(kind)])) | {"tool_calls": calls})
            if learnt and self.rng.random() < 0.4 and not marked:
                return turns
            turns += [self.said("tool") | {"tool_call_id": call["id"]} for call in calls]
        return [*turns, self.answer(learnt, marked, self.text("l" if learnt else "h"))]


def trained(kind, tokenizer, record, folder):
    """The contexts as one text, and each answer's ids."""
    encoder, contexts, answers = kind(tokenizer, tokenizer.size), [], []
    for ids, parts in encoder.encode(list(encoder.read(write_jsonl(folder / "a.jsonl", [record]), Reader()))):
        pieces = np.split(ids, np.cumsum(parts)[:-1])
        contexts += [tokenizer.decode_piece(piece) for piece in pieces[::2]]
        answers += [piece.tolist() for piece in pieces[1::2] if len(piece)]
    return "".join(contexts), answers


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in FIRSTS else pytest.mark.exhaustive) for name in NAMES]
)
def test_all_text_is_trained_on_or_refused_and_each_answer_stops(name, tmp_path):
    tokenizer, rng, accepted = tokenizer_for(name), random.Random(name), 0
    stops = np.ravel(generation_settings(tokenizer)["eos_token_id"]).tolist()
    # These hold what any template for text can write, with reasoning or without.
    simplest = [{"messages": conversation("c0word", answer)} for answer in ("l1word", "<think>l1word</think>l2word")]
    for record in [*simplest, *(RandomRecord(rng, pair=at % 2).record for at in range(16))]:
        try:
            context, answers = trained(PairEncoder if "chosen" in record else ChatEncoder, tokenizer, record, tmp_path)
        except UserError as error:
            assert "a.jsonl, line 1: " in str(error)
            continue
        accepted += 1
        learnt, said = "".join(map(tokenizer.decode_piece, answers)), json.dumps(record).replace("\\n", " ")
        assert sorted(re.findall(r"[lcf]\d+word", learnt)) == sorted(re.findall(r"l\d+word", said)), record
        assert set(re.findall(r"c\d+word", said)) <= set(re.findall(r"c\d+word", context)), record
        assert all([token in stops for token in ids] == [False] * (len(ids) - 1) + [True] for ids in answers), record
    assert accepted or re.match("idefics|llava|smolvlm", name)  # those take only lists of parts


CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"key": "a"}}}


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("gemma4", ["<|tool_response>", "<turn|>"]),
        ("inkling", ["<|content_model_end_sampling|>"] * 2),
        ("qwen3_training", ["<|im_end|>"] * 2),
    ],
)
def test_calls_and_answers_end_as_their_model_ends_them(name, ends, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = {"role": "tool", "content": "r", "tool_call_id": CALL["id"]}
    messages = [*conversation("q"), call, result, {"role": "assistant", "content": "a"}]
    tokenizer = tokenizer_for(name)
    _, answers = trained(ChatEncoder, tokenizer, {"messages": messages}, tmp_path)
    assert [tokenizer.decode_piece(ids[-1:]) for ids in answers] == ends
    stops = {tokenizer.decode_piece([token]) for token in generation_settings(tokenizer)["eos_token_id"]}
    assert stops == {"<|endoftext|>", *ends}


@pytest.mark.parametrize(("name", "closing"), [("gemma4_v10", "<channel|>"), ("qwen3_5_nothink", "</think>")])
def test_reasoning_never_follows_a_prompt_that_has_closed_it(name, closing, tmp_path):
    record, tokenizer = {"question": "q", "reasoning": "hm", "answer": "a"}, tokenizer_for(name)
    with pytest.raises(UserError, match="enable_thinking"):
        trained(ChatEncoder, tokenizer, record, tmp_path)
    record["chat_template_kwargs"] = {"enable_thinking": True}
    context, (answer,) = trained(ChatEncoder, tokenizer, record, tmp_path)
    assert closing not in context and re.search(rf"hm\s*{re.escape(closing)}\s*a", tokenizer.decode_piece(answer))
