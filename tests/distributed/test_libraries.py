"""Where a library's version or behaviour would silently change a run."""

import json
import tomllib

import pytest
import tokenizers
from packaging.requirements import Requirement

from hdtrain.data.tokenizer import load_tokenizer
from tests.support.commands import ROOT


@pytest.mark.parametrize(
    ("package", "refused", "accepted"),
    [("transformer-engine", "2.13.0", "2.11.0"), ("transformers", "5.15.1", "5.22.0"), ("lm-eval", "0.4.9", "0.4.13")],
)
def test_versions_that_do_not_work_cannot_be_installed(package, refused, accepted):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for group in (project["dependencies"], *project["optional-dependencies"].values()) for line in group]
    (versions,) = {wanted.specifier for wanted in map(Requirement, lines) if wanted.name == package}
    assert refused not in versions and accepted in versions


@pytest.fixture
def byte_level(tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    return tmp_path


def assert_reads_its_tokenizer_json(folder):
    text = "two  spaces, and a 流"
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert load_tokenizer(str(folder)).encode([text]) == [expected]


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(byte_level):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|endoftext|>", "add_bos_token": False}
    (byte_level / "tokenizer_config.json").write_text(json.dumps(settings))
    (byte_level / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert_reads_its_tokenizer_json(byte_level)


def test_mistral_common_does_not_change_the_tokenizer(byte_level, monkeypatch):
    from transformers.models.auto import tokenization_auto

    (byte_level / "tekken.json").write_text("{}")
    (byte_level / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    monkeypatch.setattr(tokenization_auto, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert_reads_its_tokenizer_json(byte_level)
