"""`hdtrain serve` as a process on loopback, through the real `openai` client."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
import torch

from hdtrain.serving.listening import listen
from hdtrain.serving.requests import MOST_BODY_BYTES
from tests.inference.test_eval import evaluated, local_tasks_only, write_choice_task, write_task  # noqa: F401
from tests.support.chats import BYTE_TEMPLATE
from tests.support.commands import hdtrain, refusal, scores, write_jsonl
from tests.support.hf import greedy_without_cache, load_export, save_byte_model
from tests.support.processes import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls the completions route so

KEY, CONTEXT = "open sesame", 100_000
NEVER_ENDS = {"256": -100}
ASCII = {str(byte): 30 for byte in range(97, 123)}


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "hdtrain", "serve", *map(str, arguments), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = process.stderr.readline()
            assert "Serving" in first, first + process.stderr.read()
            yield process, first.split()[-1]
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_byte_model(tmp_path_factory.mktemp("served") / "model")
    (folder / "chat_template.jinja").write_text(BYTE_TEMPLATE + "a:")
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """On a copy whose modeling file must not run."""
    copy = tmp_path_factory.mktemp("served") / "copy"
    hdtrain("export", model, copy, "--no-check")
    (copy / "modeling_hidden_decoding.py").write_text("raise SystemExit('code of the folder ran')")
    with serving(copy, "--api-key", KEY, "--served-model-name=hd", f"--max-model-len={CONTEXT}") as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server[1], api_key=KEY, max_retries=0)


@pytest.fixture
def complete(client):
    return lambda prompt="A tuple", **options: client.completions.create(model="hd", prompt=prompt, **options)


def post(server, route, content, key=KEY):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    return httpx.post(f"{server[1]}/{route}", content=content, headers={"Authorization": f"Bearer {key}"}, timeout=60)


def test_it_listens_on_loopback_and_lists_its_model(server, client):
    listening = [each.laddr.ip for each in psutil.Process(server[0].pid).net_connections() if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert [each.id for each in client.models.list()] == ["hd"] == [client.models.retrieve("hd").id]


def test_greedy_text_is_that_of_the_model_without_a_cache(model, complete):
    prompts = ["A tuple", "é" * 100]  # the second takes two steps to read
    reply = complete(prompts, temperature=0, max_tokens=12)
    for choice, prompt in zip(reply.choices, prompts, strict=True):
        expected = greedy_without_cache(load_export(model), prompt.encode(), 12)
        assert (choice.text, choice.finish_reason) == (bytes(expected).decode(errors="replace"), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (207, 24, 231)


def test_logprobs_are_the_trainers_whatever_the_sampling(model, complete, tmp_path):
    prompt = "Naïve " * 40
    (choice,) = complete(prompt, echo=True, logprobs=3, max_tokens=9, temperature=1.5, logit_bias=ASCII).choices
    (expected,) = scores(model, write_jsonl(tmp_path / "a.jsonl", [{"text": choice.text}]))
    found = choice.logprobs
    assert found.token_logprobs[0] is None and found.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert found.tokens[:5] == ["N", "a", "bytes:\\xc3", "bytes:\\xaf", "v"]
    assert found.text_offset[-1] == len(choice.text) - 1
    with torch.no_grad():
        likeliest = load_export(model)(torch.tensor([list(b"Na")])).logits[0, -1].log_softmax(-1).topk(3).values
    assert list(found.top_logprobs[2].values())[:3] == pytest.approx(likeliest.tolist(), abs=1e-4)
    (only_scored,) = complete(prompt, echo=True, logprobs=0, max_tokens=0).choices
    assert only_scored.text == prompt and only_scored.logprobs.token_logprobs == found.token_logprobs[:-9]


def test_a_stream_adds_up_to_the_whole_reply(complete):
    options = {"seed": 3, "max_tokens": 60, "n": 2, "logprobs": 1}
    whole = complete(**options)
    *chunks, last = complete(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage) and whole.choices[0].text != whole.choices[1].text
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [at for each in own for at in each.logprobs.text_offset] == choice.logprobs.text_offset
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_sent(complete, stream):
    options = {"seed": 1, "max_tokens": 30, "logit_bias": ASCII}
    text = complete(**options).choices[0].text
    for stop, expected, reason in ((text[10:14], text[:10], "stop"), (text[-3:] + "!", text, "length")):
        reply = complete(**options, stop=[text[2:5] + "!", stop], stream=stream)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        assert ("".join(each.text for each in choices), choices[-1].finish_reason) == (expected, reason)


def test_sampling_settings_take_effect(complete):
    def text(**options):
        return complete(max_tokens=20, **{"logit_bias": ASCII, "seed": 0} | options).choices[0].text

    greedy = text(temperature=0)
    assert greedy == text(top_p=0) == text(extra_body={"top_k": 1}) == text(extra_body={"min_p": 1}) != text()
    assert text(seed=1) != text() and text(seed=None) != text(seed=None)
    for penalty in ({"frequency_penalty": 2}, {"presence_penalty": 2}, {"extra_body": {"repetition_penalty": 9}}):
        assert len(set(text(temperature=0, **penalty))) > len(set(greedy))
    ended = complete(logit_bias={"256": 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)


def test_a_chat_is_its_template_and_a_token_name_stays_text(client, complete):
    said = "Hi <|endoftext|>"
    options = {"temperature": 0, "max_tokens": 8, "logit_bias": ASCII}
    (expected,) = complete([*b"u:", *said.encode(), 256, *b"a:"], logprobs=0, **options).choices
    options |= {"model": "hd", "messages": [{"role": "user", "content": [{"type": "text", "text": said}]}]}
    (choice,) = client.chat.completions.create(**options, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs.token_logprobs
    assert [(each.bytes, len(each.top_logprobs)) for each in choice.logprobs.content] == [
        ([byte], 2) for byte in expected.text.encode()
    ]
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**options, stream=True)]
    assert (deltas[0].role, "".join(each.content for each in deltas)) == ("assistant", expected.text)


USER = {"role": "user", "content": "Hi"}
BAD = [
    *(("completions", body, 400, "") for body in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}')),
    ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    ("completions", b" " * (MOST_BODY_BYTES + 1), 413, "size"),
    ("completions", {}, 400, "prompt"),
    *(
        ("completions", {"prompt": prompt}, 400, "")
        for prompt in ("", [], [[]], 5, [True], [1.5], [257], [-1], ["a", 1])
    ),
    ("completions", {"prompt": ["a"] * 65, "n": 2}, 400, "at most 128"),
    ("completions", {"prompt": "a" * CONTEXT}, 400, "maximum context length"),
    ("completions", {"prompt": "a" * 8_000_000, "stream": True}, 400, "maximum context length"),
    ("completions", {"prompt": "a", "max_tokens": 10**30}, 400, "maximum context length"),
    ("completions", {"prompt": "a", "model": "other"}, 404, "'hd'"),
    *(
        ("completions", {"prompt": "a", name: value}, 400, name)
        for name, value in [
            *[("temperature", -1), ("top_p", 2), ("n", 0), ("max_tokens", "5"), ("logprobs", 21), ("stop", [1])],
            *[("seed", 2**64), ("logit_bias", {"257": 1}), ("logit_bias", {"a": 1}), ("suffix", "x"), ("topp", 1)],
        ]
    ),
    *(
        ("chat/completions", {"messages": messages}, 400, "messages")
        for messages in ([], "Hi", [{"role": "cook", "content": "Hi"}], [{"role": "user"}], [{"role": []}])
    ),
    ("chat/completions", {"messages": [USER | {"content": [{"type": "image_url"}]}]}, 400, "not text"),
    ("chat/completions", {"messages": [USER], "tools": [{"type": "function"}]}, 400, "tools"),
    ("chat/completions", b'{"messages": [{"role": "user", "content": ' + b"[" * 10**5, 400, "recursion limit"),
    *(
        ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": [{"arguments": text}]}, USER]}, 400, "")
        for text in ("[" * 10**5, "[" * 900 + "]" * 900, "[" + "1+" * 10**5 + "1]")
    ),
    ("embeddings", {}, 404, "Not Found"),
    ("models", {}, 405, "Not Allowed"),
]


@pytest.mark.parametrize(("route", "body", "status", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_an_error_in_openais_form(server, route, body, status, cause):
    response = post(server, route, body)
    error = response.json()["error"]
    assert (response.status_code, list(error)) == (status, ["message", "type", "param", "code"]), error
    assert cause in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_breaks_its_schema_is_an_error(complete, stream):
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    asked = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    with pytest.raises(openai.APIError, match="non-unique"):
        list(complete(max_tokens=200, stream=stream, extra_body=asked))


def test_the_key_is_needed(server):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=server[1], api_key="open").models.list()
    assert httpx.post(f"{server[1]}/completions", json={"prompt": "a"}).status_code == 401


def test_an_open_address_without_a_key_gets_a_warning(monkeypatch):
    class Unbound:
        def getsockname(self):
            return "0.0.0.0", 8000

    warnings = []
    monkeypatch.setattr("hdtrain.serving.listening.log.warning", lambda *parts: warnings.append(parts))
    listen("127.0.0.1", 0, None).close()
    monkeypatch.setattr(socket, "create_server", lambda *unused, **also_unused: Unbound())
    listen("0.0.0.0", 8000, KEY)
    assert not warnings
    listen("0.0.0.0", 8000, None)
    assert len(warnings) == 1


def is_idle(process):
    before = psutil.Process(process.pid).cpu_times().user
    time.sleep(0.5)
    return psutil.Process(process.pid).cpu_times().user == before


def test_long_requests_hold_up_nobody_and_end_when_their_clients_hang_up(server, complete):
    def text(seed):
        return complete(seed=seed, max_tokens=10).choices[0].text

    alone, connections = [text(seed) for seed in range(10)], []
    for stream in (True, False):  # each would take hours
        body = json.dumps(
            {"prompt": "a", "max_tokens": CONTEXT - 1, "n": 128, "stream": stream, "logit_bias": NEVER_ENDS}
        )
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
        connections.append(socket.create_connection(("127.0.0.1", urlsplit(server[1]).port)))
        connections[-1].sendall(f"{head}\r\n\r\n{body}".encode())
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(text, range(10))) == alone
    assert not is_idle(server[0])
    for connection in connections:
        connection.close()
    wait_until(lambda: is_idle(server[0]))


def test_the_harness_scores_through_the_server_as_eval_does(model, server, tmp_path, monkeypatch):
    import lm_eval

    choices = [{"q": f"Pier {at} has", "choices": ["oars", "nets", "sail"], "a": at % 3} for at in range(9)]
    write_choice_task(tmp_path / "tasks", choices)
    metric = {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}
    texts = [{"q": each["q"], "a": " n"} for each in choices]
    write_task(tmp_path / "tasks", "own_text", texts, output_type="loglikelihood", metric_list=[metric])
    _, (expected,) = evaluated(tmp_path, model, "--tasks=own_choice,own_text", "--include-path", tmp_path / "tasks")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    found = lm_eval.simple_evaluate(
        "local-completions",
        {"model": "hd", "base_url": f"{server[1]}/completions", "tokenizer": str(model), "batch_size": 4},
        tasks=["own_choice", "own_text"],
        task_manager=lm_eval.tasks.TaskManager(include_path=str(tmp_path / "tasks")),
        bootstrap_iters=0,
    )["results"]
    assert found["own_choice"]["acc,none"] == expected["own_choice"]["acc"]
    assert found["own_text"]["perplexity,none"] == pytest.approx(expected["own_text"]["perplexity"], rel=1e-4)


def test_mistakes_are_refused_before_the_model_is_read(server, monkeypatch):
    assert re.search("port.*in use", refusal("serve", "nowhere", "--port", urlsplit(server[1]).port))
    assert "port 70000" in refusal("serve", "nowhere", "--port=70000")
    assert "empty" in refusal("serve", "nowhere", "--api-key=")
    assert "--engine vllm" in refusal("serve", "nowhere", "--vllm-args=-tp 2")
    monkeypatch.setattr("shutil.which", lambda *unused, **also_unused: None)
    assert "vllm-plugin" in refusal("serve", "nowhere", "--engine=vllm")
