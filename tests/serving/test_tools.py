"""Reasoning, tool calls and JSON, under the chat templates of real models, which TRL ships.

A random model stands in for one that must be forced, and a scripted one for one that answers by itself.
"""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import trl

import hdtrain
from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.hf.tokens import transformers_tokenizer
from hdtrain.serving.engine import Engine
from hdtrain.serving.generation import steps
from hdtrain.serving.replies import ChatReply, CompletionReply
from hdtrain.serving.requests import ApiError, ChatRequest, CompletionRequest
from tests.support.hf import save_stream_model
from tests.support.models import random_weights

# Each template's end tokens.
TEMPLATES = {
    "qwen3": ["<|im_end|>"],
    "qwen3_thinking_2507": ["<|im_end|>"],
    "qwen3_6": ["<|im_end|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama3_1": ["<|eot_id|>"],
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>"],
    "smollm2": ["<|im_end|>"],
}
WITH_CALLS = list(TEMPLATES)[:5]
USER = {"role": "user", "content": "Weather in <think>Oslo?"}
PLACE = {"city": {"enum": ["Oslo", "Bodø"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
SCHEMA = {"type": "object", "properties": PLACE, "required": list(PLACE), "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": SCHEMA}}
    for name in ("weather", "weather_at_sea")
]
AS_JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
ARGUMENTS = {"city": "Bodø", "days": 3}


class Served:
    def __init__(self, name, folder):
        template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
        tokenizer = transformers_tokenizer(load_tokenizer("bytes"))
        tokenizer.add_tokens(
            sorted({*re.findall(r"<[|｜][\w▁]+[|｜]>", template), *TEMPLATES[name]}), special_tokens=True
        )
        if name == "qwen3":  # as in its own tokenizer. In the others, these are spelt out
            tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        tokenizer.chat_template, tokenizer.eos_token, tokenizer.bos_token = (
            template,
            TEMPLATES[name][0],
            "<|endoftext|>",
        )
        tokenizer.save_pretrained(folder / "tokenizer")
        model = ModelConfig(
            layers=1, hidden=32, heads=2, kv_heads=1, head_dim=8, ffn_hidden=64, vocab=288, max_length=8192
        )
        hd, ours = HDConfig(layout="full", kv="shared"), Tokenizer.from_saved(folder / "tokenizer")
        out = save_stream_model(folder / "model", model, hd, 2, random_weights(model, 2, 0), ours)
        self.tokenizer, self.ends = tokenizer, tokenizer.convert_tokens_to_ids(TEMPLATES[name])
        transformers.GenerationConfig(eos_token_id=self.ends).save_pretrained(out)
        self.model = hdtrain.load(out)
        self.engine = Engine(self.model)

    def reply(self, script=None, kind=ChatRequest, **body):
        """Whole, after a check that its stream adds up to that. A scripted model prefers the tokens of `script`."""
        body = ({"messages": [USER]} if kind is ChatRequest else {}) | {"max_tokens": 400, "seed": 0} | body
        request = kind.parse(json.dumps(body).encode())
        (job,) = self.engine.chat_jobs(request) if kind is ChatRequest else self.engine.completion_jobs(request)
        model = self.model.module if script is None else self.scripted(script)
        reply = (ChatReply if kind is ChatRequest else CompletionReply)("hd", [job], 1, self.engine.token_bytes)
        self.prompt, message = job.prompt, {}
        for piece in steps(model, self.tokenizer.backend_tokenizer, self.ends, job):
            reply.add(0, piece)
            (choice,) = reply.chunk(0, piece)["choices"]
            for name, value in choice.get("delta", {"content": choice.get("text")}).items():
                if value:
                    message[name] = message[name] + value if name in message else value
        calls = [
            (each["function"]["name"], json.loads(each["function"]["arguments"]))
            for each in message.get("tool_calls", [])
        ]
        parts = {"content": message.get("content", ""), "reasoning": message.get("reasoning", ""), "calls": calls}
        return SimpleNamespace(**parts, finish=choice["finish_reason"])

    def scripted(self, script):
        ids, module = (
            iter([*self.tokenizer.encode(script, add_special_tokens=False), *self.ends[:1] * 999]),
            self.model.module,
        )

        class Scripted:
            config, device, model = module.config, module.device, SimpleNamespace(prefill=lambda *unused: None)

            def __call__(self, *unused, **also_unused):
                return SimpleNamespace(logits=50.0 * torch.eye(288)[None, [next(ids)]])

        return Scripted()

    def written(self, answer, **variables):
        """What Transformers writes for an answer, after the prompt."""
        options = {"tools": TOOLS, "tokenize": False, **variables}
        prompt = self.tokenizer.apply_chat_template([USER], add_generation_prompt=True, **options)
        whole = self.tokenizer.apply_chat_template([USER, {"role": "assistant", **answer}], **options)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, Served(name, tmp_path_factory.mktemp(name)))


def call(name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": ARGUMENTS}}


def thinking(name):
    return {"gptoss": {"thinking": "It may\nrain."}, "llama3_1": {}}.get(name, {"reasoning_content": "It may\nrain."})


def follows_the_schema(value):
    return value.keys() == PLACE.keys() and value["city"] in ("Oslo", "Bodø") and value["days"] in range(1, 8)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_reasoning_content_and_calls_come_apart(served, name):
    model, reasoning = served(name), "".join(thinking(name).values())
    reply = model.reply(model.written({"content": "It is <b>wet</b>.", **thinking(name)}), tools=TOOLS)
    assert vars(reply) == {"content": "It is <b>wet</b>.", "reasoning": reasoning, "calls": [], "finish": "stop"}
    expected = model.tokenizer.apply_chat_template([USER], tools=TOOLS, add_generation_prompt=True)
    assert model.prompt == expected["input_ids"]

    script = model.written({"content": "", "tool_calls": [call()], **thinking(name)})
    reply = model.reply(script, tools=TOOLS)
    assert vars(reply) == {
        "content": "",
        "reasoning": reasoning,
        "calls": [("weather", ARGUMENTS)],
        "finish": "tool_calls",
    }
    assert model.reply(script, tools=TOOLS, tool_choice="none").calls == []


def test_several_calls_unless_one_is_asked_for(served):
    model = served("qwen3")
    script = model.written({"content": "Wait.", "tool_calls": [call(), call("weather_at_sea")]})
    reply = model.reply(script, tools=TOOLS)
    assert (reply.content.strip(), [name for name, _ in reply.calls]) == ("Wait.", ["weather", "weather_at_sea"])
    assert len(model.reply(script, tools=TOOLS, parallel_tool_calls=False).calls) == 1


@pytest.mark.parametrize("script", ['<tool_call>{"name": "wea', "<tool_call>[1]</tool_call> and", " a < b \n", " "])
def test_what_is_no_call_stays_content(served, script):
    assert vars(served("qwen3").reply(script, tools=TOOLS)) == {
        "content": script,
        "reasoning": "",
        "calls": [],
        "finish": "stop",
    }


def test_a_prompt_may_open_the_reasoning_or_close_it(served):
    model = served("deepseek_r1_distill")
    assert model.reply("Hm.\n</think>\n\nWet.").reasoning == "Hm."
    reply = model.reply(f"Hm.</think>\n\n{json.dumps(ARGUMENTS, ensure_ascii=False)}", response_format=AS_JSON)
    assert (reply.reasoning, json.loads(reply.content)) == ("Hm.", ARGUMENTS)

    model = served("qwen3")
    assert model.reply("Wet.", chat_template_kwargs={"enable_thinking": False}).content == "Wet."
    expected = model.tokenizer.apply_chat_template([USER], add_generation_prompt=True, enable_thinking=False)
    assert model.prompt == expected["input_ids"]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_is_held_to_a_schema_or_a_tool(served, name, seed):
    model, options = served(name), {"seed": seed, "chat_template_kwargs": {"enable_thinking": False}}
    assert follows_the_schema(json.loads(model.reply(response_format=AS_JSON, **options).content))
    if name in WITH_CALLS:
        for choice, names in (
            ("required", ("weather", "weather_at_sea")),
            (call("weather_at_sea"), ("weather_at_sea",)),
        ):
            reply = model.reply(tools=TOOLS, tool_choice=choice, **options)
            ((function, arguments),) = reply.calls
            assert function in names and follows_the_schema(arguments) and reply.finish == "tool_calls"


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_grammar_lets_the_model_reason_and_answer_in_its_own_way(served, name):
    model, reasoning = served(name), "".join(thinking(name).values())
    script = model.written({"content": json.dumps(ARGUMENTS, ensure_ascii=False), **thinking(name)})
    reply = model.reply(script, tools=TOOLS, response_format=AS_JSON)
    assert (reply.reasoning, json.loads(reply.content)) == (reasoning, ARGUMENTS)
    script = model.written({"content": "", "tool_calls": [call("weather_at_sea")], **thinking(name)})
    reply = model.reply(script, tools=TOOLS, tool_choice="required")
    assert (reply.reasoning, reply.calls) == (reasoning, [("weather_at_sea", ARGUMENTS)])


@pytest.mark.parametrize("script", ['{"name": "Ada", "days": 3}', '{"name": "ResNet", "parameters": {"depth": 50}}'])
def test_json_that_begins_as_a_bare_call_does_is_content(served, script):
    model, options = served("llama3_1"), {"tools": TOOLS, "response_format": {"type": "json_object"}}
    reply = model.reply(script, **options)
    assert (reply.content, reply.calls) == (script, [])
    reply = model.reply(model.written({"content": "", "tool_calls": [call()]}), tools=TOOLS, response_format=AS_JSON)
    assert (reply.content, reply.calls) == ("", [("weather", ARGUMENTS)])


def test_an_answer_that_a_client_has_parsed_can_be_sent_back(served):
    answer = {"role": "assistant", "content": '{"schema": "public"}', "parsed": {"schema": "public"}}
    assert served("qwen3").reply("Wet.", messages=[USER, answer, USER]).content == "Wet."


def test_a_completion_takes_a_schema_and_may_pass_its_end(served):
    model = served("smollm2")
    assert follows_the_schema(
        json.loads(model.reply(kind=CompletionRequest, prompt="a", response_format=AS_JSON).content)
    )
    assert (
        model.reply("b", CompletionRequest, prompt="a", ignore_eos=True, max_tokens=3).content == "b" + 2 * "<|im_end|>"
    )
    assert json.loads(model.reply('{"a": [1]}', response_format={"type": "json_object"}).content) == {"a": [1]}


def test_what_no_grammar_holds_is_checked_at_the_end(served):
    def calling(name, arguments, **body):
        model, function = served(name), {"name": "weather", "arguments": arguments}
        return model.reply(model.written({"content": "", "tool_calls": [{"function": function}]}), **body)

    wrong, strict = ARGUMENTS | {"days": 9}, [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
    assert calling("qwen3", wrong, tools=TOOLS).calls == [("weather", wrong)]
    assert calling("qwen3", ARGUMENTS, tools=strict).calls == [("weather", ARGUMENTS)]
    for name, body in (("qwen3", {"tools": strict}), ("qwen3_6", {"tools": TOOLS, "tool_choice": "required"})):
        with pytest.raises(ApiError, match=r"\$.days, 9 is greater"):
            calling(name, wrong, **body)
    with pytest.raises(ApiError, match="not JSON"):
        served("smollm2").reply(response_format=AS_JSON, stop=",")


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("smollm2", {"tools": TOOLS}, "drops the tools"),
        ("qwen3", {"tools": TOOLS, "tool_choice": call("other")}, "not among the tools"),
        ("qwen3", {"tool_choice": "required"}, "not among the tools"),
        ("qwen3", {"tools": [call("a b")]}, "tools: "),
        ("qwen3", {"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ("qwen3", {"response_format": AS_JSON | {"json_schema": {"schema": {"type": "town"}}}}, "cannot be enforced"),
        ("qwen3", {"response_format": AS_JSON | {"json_schema": {"schema": {"const": "a" * 2**17}}}}, "131,072 char"),
        *(
            ("qwen3", {"response_format": AS_JSON | change}, "schema")
            for change in (
                {"json_schema": SCHEMA},
                {"json_schema": {"name": "place", "parameters": SCHEMA}},
                {"json_schema": {"schema": AS_JSON["json_schema"]}},
                {"json_schema": {"schema": {}, "required": ["city"]}},
                {"type": "json_object"},
                {"type": "text"},
                {"schema": SCHEMA},
            )
        ),
        *(
            ("qwen3", body, "has no effect here")
            for body in (
                {"tools": [{"type": "function", "function": {"name": "f", "input_schema": SCHEMA}}]},
                {"tools": [{"type": "function", "function": {"name": "f"}, "parameters": SCHEMA}]},
                {"tools": [TOOLS[0] | {"strict": True}]},
                {"tools": TOOLS, "tool_choice": call() | {"parameters": SCHEMA}},
                {"messages": [USER | {"response_format": AS_JSON}]},
                {"chat_template_kwargs": {"response_format": AS_JSON}},
            )
        ),
        ("qwen3", {"response_format": AS_JSON, "ignore_eos": True}, "Leave out ignore_eos"),
        ("qwen3", {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template cannot be set"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(served, name, body, cause):
    with pytest.raises(ApiError, match=cause):
        served(name).reply(**body)
