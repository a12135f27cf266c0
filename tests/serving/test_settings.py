"""What a request or the model asks for is obeyed, or refused by name. The engine runs here, without its routes."""

import json
import logging

import pytest
import torch

import hdtrain
from hdtrain.serving.engine import Engine
from hdtrain.serving.generation import Piece, steps
from hdtrain.serving.requests import ApiError, ChatRequest, CompletionRequest
from tests.support.hf import load_export, save_byte_model

END = "<|endoftext|>"
THREE_ROLES = "{% for m in messages if m.role in ('system', 'user', 'assistant') %}{{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_byte_model(tmp_path_factory.mktemp("settings") / "model", eos_token=None)
    (folder / "chat_template.jinja").write_text(THREE_ROLES)
    return folder


@pytest.fixture
def engine_with(folder):
    def engine_with(**settings):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 0} | settings))
        return Engine(hdtrain.load(folder))

    return engine_with


def completions(engine, **body):
    for job in engine.completion_jobs(CompletionRequest.parse(json.dumps({"prompt": "A tuple"} | body))):
        yield Piece.joined(list(steps(engine._module, engine._backend, engine._ends, job)))


def tokens(engine, **body):
    return [[each.token for each in whole.scored] for whole in completions(engine, logprobs=0, **body)]


def test_the_models_settings_give_the_tokens_of_transformers(folder, engine_with):
    def generated():
        ids = load_export(folder).generate(torch.tensor([list(b"A tuple")]))
        return ids[:, 7:].tolist()

    greedy = {"do_sample": False, "max_new_tokens": 20}
    (plain,) = tokens(engine_with(**greedy))
    assert [plain] == generated()
    for settings in (
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": plain[1:3]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[:2]]},
        {"sequence_bias": [[plain[:1], -50.0]]},
        {"eos_token_id": plain[0], "min_new_tokens": 4},
        {"max_new_tokens": None, "max_length": 12},
    ):
        found = tokens(engine_with(**greedy | settings))
        assert found == generated() and (found != [plain] or len(set(plain)) == len(plain)), settings
    assert tokens(engine_with(**greedy), temperature=2, seed=0) != [plain]


def test_a_setting_that_is_not_obeyed_is_named(engine_with, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hdtrain"), "propagate", True)
    engine_with(num_beams=4, penalty_alpha=0)
    assert "does not support the model's num_beams, in" in caplog.text


def test_neighbouring_seeds_share_no_completion(engine_with):
    engine = engine_with()
    found = [tuple(ids) for seed in (1, 2) for ids in tokens(engine, seed=seed, n=3, temperature=2)]
    assert len(set(found)) == 6


def test_special_tokens_are_read_in_a_prompt_and_kept_in_an_answer(folder, engine_with):
    engine, prompt = engine_with(), f"a{END}é"
    expected = hdtrain.load(folder).tokenizer.encode(prompt)
    for given in (prompt, expected):
        (whole,) = completions(engine, prompt=given, echo=True, logprobs=0, max_tokens=2, logit_bias={"256": 100})
        assert whole.text == prompt + 2 * END and [each.token for each in whole.scored] == [*expected, 256, 256]
        assert [each.offset for each in whole.scored] == [0, 1, 14, 14, 15, 28]
    (stopped,) = completions(engine, stop=END, logprobs=0, logit_bias={"256": 100})
    assert (stopped.text, stopped.finish_reason, stopped.generated) == ("", "stop", 1)
    model = hdtrain.load(folder)
    assert model.generate([prompt], max_new_tokens=4) == model.generate([expected], max_new_tokens=4)


def test_a_message_reaches_the_model_or_is_refused_by_its_role(engine_with):
    def prompt(role):
        messages = [{"role": role, "content": "Be brief"}, {"role": "user", "content": "Hi"}]
        return bytes(engine.chat_jobs(ChatRequest(messages=messages))[0].prompt)

    engine = engine_with()
    assert prompt("developer") == prompt("system") == b"Be brief;Hi;"
    with pytest.raises(ApiError, match="drops the tool text"):
        prompt("tool")


@pytest.mark.parametrize(
    ("body", "named"), [({"top_logprobs": 2}, "top_logprobs"), ({"stream_options": {"x": 1}}, "stream_options.x")]
)
def test_a_parameter_that_would_have_no_effect_is_refused(body, named):
    with pytest.raises(ApiError, match=named):
        ChatRequest.parse(json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | body))
