import json
import sys
import tempfile
from pathlib import Path

import pytest

import hdtrain as api
from tests.serving.support import beside_vllm, require_vllm
from tests.support.chats import BYTE_TEMPLATE
from tests.support.commands import hdtrain, small_run


@pytest.fixture
def scratch():
    """With a short name: vLLM puts its sockets there, and their paths may have 107 characters."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.long
def test_a_checkpoint_answers_a_chat_through_vllm(tmp_path, corpus, scratch):
    require_vllm()
    hdtrain("train", "+stage=hd4", *small_run(tmp_path / "run", corpus, "train.steps=1", "train.progressive=false"))
    model = tmp_path / "run" / "hd4"
    (tmp_path / "chat.jinja").write_text(BYTE_TEMPLATE)
    serve = [sys.executable, "-m", "hdtrain", "serve", model, "--engine=vllm", "--dtype=fp32", "--max-model-len=64"]
    serve.append(f"--vllm-args=--enforce-eager --kv-cache-memory-bytes=64M --chat-template={tmp_path}/chat.jinja")
    out = beside_vllm(
        *("python", Path(__file__).with_name("ask_a_server.py"), *serve), HDTRAIN_API_KEY="key", TMPDIR=str(scratch)
    )
    found, prompt, loaded = json.loads(out.splitlines()[-1]), [*b"u:Hi", 256], api.load(model)
    (expected,) = loaded.generate([prompt], max_new_tokens=9)
    answer = expected.token_ids + [loaded.tokenizer.eos_token_id] * expected.ended
    (logprobs,) = loaded.score([prompt + answer])
    assert (found["name"], found["needs_key"]) == (str(model), True)
    assert found["logprobs"] == pytest.approx(logprobs[-len(answer) :], abs=1e-4)
    assert not list(scratch.glob("hdtrain-serve-*"))
