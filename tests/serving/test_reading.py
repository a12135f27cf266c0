"""What a real chat template writes, the reader gives back. The templates are those that TRL ships."""

import json
import random
import re
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from hdtrain.data.chat.template import ChatTemplate
from hdtrain.serving.answer_format import AnswerFormat

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
# Those for training write the same text, and those for images take no text as content.
NAMES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if not re.search("training|idefics|llava|smolvlm$", path.stem)
)
ENDS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|eot|>"),
    *("<|tool_response>", "<end_of_turn>", "</assistant>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
    "<|content_model_end_sampling|>",
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
USER = {"role": "user", "content": "Well?"}
PROSE = [
    *("Wet", "é😀", " ", "    ", "\n", "\n\n", "\t", "3", "null", "a < b", "<", "</", "[", '"', "'", "\\", "\\n"),
    *('{"a": 1}', ", f(", ")", "<think>", "<tool_call>", "</tool_call>", "</parameter>", "</arg_value>"),
]
LOOKALIKES = ["3", "1.10", "true", "None", "null", '"a"', '{"a": 1}', "[1]", "", " ", "\n", "    x\n", "007"]
PARAMETERS = {
    "$defs": {"Text": {"type": "string"}, "Place": {"type": "object"}, "Code": {"enum": ["1", "true"]}},
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "by_ref": {"$ref": "#/$defs/Text"},
        "maybe": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
        "code": {"allOf": [{"$ref": "#/$defs/Code"}]},
        "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "number": {"type": "number"},
        "flag": {"type": "boolean"},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("f", "look_up")]


class Model:
    def __init__(self, source, own=None):
        self.source = source
        self.ends = ENDS + ["<|end|>"] * ("<|channel|>" not in source)
        template = ChatTemplate(source, SimpleNamespace(named_tokens=TOKENS, special_tokens={}, stop_tokens=[]))
        self.form, self.prompt = AnswerFormat(template, own, self.ends), self.render([], add_generation_prompt=True)

    def render(self, answers, **options):
        text = render_jinja_template([[USER, *answers]], chat_template=self.source, **TOKENS, **options)[0][0]
        return text.partition(USER["content"])[2]

    def written(self, content, reasoning, calls):
        """None if the template refuses the message, or writes it after another prompt than the live one."""
        answer = {"role": "assistant", "content": content}
        if reasoning:
            answer |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        for spell in (dict, partial(json.dumps, ensure_ascii=False)):
            functions = [{"name": name, "arguments": spell(arguments)} for name, arguments in calls]
            listed = [{"id": "call00000", "type": "function", "function": each} for each in functions]
            try:
                text = self.render([answer | ({"tool_calls": listed} if calls else {})])
            except Exception:
                continue
            if text.startswith(self.prompt):
                return re.split("|".join(map(re.escape, self.ends)), text.removeprefix(self.prompt))[0]
        return None

    def reader(self, **options):
        defaults = {"layout": self.form.after(self.prompt), "tools": TOOLS, "most_calls": None, "is_json": False}
        return self.form.reader(**defaults | options)

    def read(self, chunks, finish="stop", **options):
        reader = self.reader(**options)
        for chunk in chunks:
            reader.add(chunk, None)
        reader.add("", finish)
        calls = [(name, json.loads(arguments)) for name, arguments in reader.calls]
        return "".join(reader.content), "".join(reader.reasoning), calls


@cache
def model_of(name):
    return Model((FOLDER / f"{name}.jinja").read_text())


def prose(rng):
    return "".join(["A", *rng.choices(PROSE, k=rng.randrange(6)), "z"])


def some_call(rng):
    def text():
        return rng.choice([prose(rng), rng.choice(LOOKALIKES), rng.choice(PROSE) + prose(rng) + rng.choice(PROSE)])

    values = {"text": text(), "by_ref": text(), "maybe": rng.choice([None, "3", " null", prose(rng)])}
    values |= {"code": rng.choice(["1", "true"]), "number": rng.choice([-3, 0.5, 10**20]), "flag": rng.random() < 0.5}
    values["place"] = {"at": [1, True, None, text()], "in": {}}
    return rng.choice(["f", "look_up"]), dict(rng.sample(list(values.items()), rng.randrange(5)))


def cuts(text, rng):
    places = sorted(rng.choices(range(len(text) + 1), k=6))
    return [text], list(text), [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_any_message_comes_back_however_it_is_cut(name):
    model, rng, tried = model_of(name), random.Random(name), 0
    assert model.form.reads_calls == model.form.writes_calls
    for _ in range(25):
        calls = [some_call(rng) for _ in range(rng.randrange(3) * model.form.reads_calls)]
        content = rng.choice(["", " ", "\n"]) + prose(rng) + rng.choice(["", " ", "\n"])
        content, reasoning = rng.choice([content, ""]) if calls else content, rng.choice([prose(rng), ""])
        # What a template leaves out or trims, the model never wrote.
        if (text := model.written(content, reasoning, calls)) == model.written(content, "", calls):
            reasoning = ""
        for shorter in (content.lstrip("\n"), content.rstrip(), content.strip(), ""):
            content = shorter if model.written(shorter, reasoning, calls) == text else content
        calls = calls[:1] if model.written(content, reasoning, calls[:1]) == text else calls
        if text is None:
            continue
        if name == "gptoss" and calls and content:  # it writes that as reasoning
            content, reasoning = "", content
        tried += 1
        for chunks in cuts(text, rng):
            assert model.read(chunks) == (content, reasoning, calls), text
    assert tried or model.written("A", "B", []) is None


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_that_is_cut_off_loses_no_word(name):
    model, calls = model_of(name), [("f", {"text": "Ж1", "by_ref": "Ж2"})]
    text = model.written("Ж3", "Ж4", calls) or model.written("", "", calls) or "Ж3"
    for end in range(len(text)):
        parts = model.read([text[:end]], "length")
        assert str(parts).count("Ж") == text[:end].count("Ж") and parts[2] in ([], calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", 'So\n<tool_call>\n{"name": "f", "text": "lost?"}\n</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"number": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": ' + "[" * 10**5),
        ("qwen3", "    Open with <think> and end with </think>.\n"),
        ("qwen3_coder", "<tool_call>\n<function=f>\nlost?\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=text>\nlost?\n</function>\n</tool_call>"),
        ("llama3_1", 'Send {"name": "f", "parameters": {}}'),
        ("llama3_1", '{"name": "Ada"}'),
        ("lfm2_2_5", "First, f(text='a') and then"),
        ("gptoss", "<|channel|>notes<|message|>lost?"),
        ("gptoss", "<|channel|>analysis to=python<|message|>print(1)"),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text": '),
        ("gptoss", "No channel."),
    ],
    ids=lambda each: each[:20],
)
def test_what_is_not_understood_stays_content(name, text):
    assert model_of(name).read([text]) == model_of(name).read(text) == (text, "", [])


def test_harmony_as_its_guide_has_it():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text":"a"}'
    )
    assert model_of("gptoss").read(text) == ("Wait.", "Hm.", [("f", {"text": "a"})])


def test_json_arguments_keep_their_spelling_and_a_call_too_many_stays_content():
    reader, call = model_of("qwen3").reader(most_calls=1), '<tool_call>{"name":"f","arguments":%s}</tool_call>'
    reader.add(call % '{"number":1.10e400}' + call % "{}", "stop")
    assert (reader.calls, reader.content) == ([("f", '{"number":1.10e400}')], [call % "{}"])


def test_a_value_may_hold_a_whole_call():
    model = model_of("qwen3_coder")
    calls = [("f", {"text": model.written("", "", [("f", {"text": "a"})]), "flag": True}), ("look_up", {"text": "b"})]
    assert model.read(model.written("", "", calls)) == ("", "", calls)


def test_a_call_inside_a_json_answer_is_text():
    text = '{"tip": "<tool_call><function=f></function></tool_call>"}'
    assert model_of("qwen3_coder").read(text, is_json=True) == (text, "", [])


def test_the_requests_own_prompt_says_whether_the_reasoning_is_open():
    model = model_of("deepseekv3")
    assert model.read("Wet.") == ("", "Wet.", [])
    assert model.read("Wet.", layout=model.form.after("<｜tool▁outputs▁end｜>")) == ("Wet.", "", [])


def test_a_tokenizers_response_template_reads_another_syntax():
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<do>{{ c.function | tojson }}</do>{% endfor %}</s>{% endfor %}"
    )
    calls = {
        "open": "<do>",
        "close": "</do>",
        "repeats": True,
        "content": "json",
        "transform": {"function": "{content}"},
    }
    fields = {"content": {}, "thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls}
    model = Model(source, {"start_anchor": "</s>", "fields": fields})
    assert model.read('<hm>A</hm>B<do>{"name": "f", "arguments": {}}</do>') == ("B", "A", [("f", {})])
    assert model.read('B<do>{"name') == ('B<do>{"name', "", [])
    assert not Model(source).form.reads_calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5_1", "gptoss"])
def test_the_text_that_is_searched_again_does_not_grow(name):
    model, long = model_of(name), "A<b \n" * 300 + "z"
    reader, held = model.reader(), 0
    for character in model.written("", long, [("f", {"text": long})]):
        reader.add(character, None)
        held = max(held, len(reader._text))
    assert held < 64
