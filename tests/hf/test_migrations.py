import json
import shutil

import pytest
import torch

from hdtrain.hf.export_config import stream_config
from hdtrain.hf.migrations import FORMAT_VERSION, migrated
from hdtrain.hf.modeling_hidden_decoding import HiddenDecodingConfig, HiddenDecodingForCausalLM
from hdtrain.stored import open_model
from tests.support.commands import ROOT
from tests.support.hf import edit_config, load_export, logprobs

RELEASES = ROOT / "tests/release"
EXPORTS = sorted(str(folder.relative_to(RELEASES)) for folder in RELEASES.glob("*/export*"))
IDS = [3, 17, 5, 30, 8, 21, 2, 39, 11, 4, 26, 9]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_computes_as_its_own_code(folder):
    """Today's layers on the migrated config, as the vLLM plug-in has them."""
    config = HiddenDecodingConfig(**migrated(config_of(folder)))
    today = HiddenDecodingForCausalLM.from_pretrained(folder, config=config)
    torch.testing.assert_close(logprobs(today, IDS), logprobs(load_export(folder), IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_migrated_export_computes_what_its_own_code_does(name, tmp_path):
    assert_computes_as_its_own_code(shutil.copytree(RELEASES / name, tmp_path / "export"))


@pytest.mark.parametrize("name", EXPORTS)
def test_a_migrated_config_has_the_keys_of_a_new_export(name):
    stored, config = open_model(str(RELEASES / name)), migrated(config_of(RELEASES / name))
    new = stream_config(stored.model, stored.hd, stored.streams)
    of_the_folder = {"architectures", "auto_map", "dtype", "bos_token_id", "eos_token_id", "pad_token_id"}
    assert config.keys() ^ new.keys() <= of_the_folder | {"output_router_logits"}
    assert config["hdtrain"]["format"] == FORMAT_VERSION
    assert migrated(config) == config and migrated(new) == new


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exports_own_code_runs_on_the_config_class_that_the_plug_in_registers(name, tmp_path):
    folder = shutil.copytree(RELEASES / name, tmp_path / "export")
    # A class of this test's own, as Transformers ties the first model that it loads to the config's class for good.
    registered = type("HiddenDecodingConfig", (HiddenDecodingConfig,), {})
    mixed = load_export(folder, config=registered.from_pretrained(folder))
    assert type(mixed) is not HiddenDecodingForCausalLM and type(mixed.config) is registered
    assert torch.equal(logprobs(mixed, IDS), logprobs(load_export(folder), IDS))


def test_a_key_that_was_edited_under_its_earlier_name_holds_for_every_reader(tmp_path):
    folder = shutil.copytree(RELEASES / "8af08a6/export", tmp_path / "export")
    edit_config(folder, routed_scaling_factor=2.5, residual_scale=0.5)
    model = open_model(str(folder)).model
    assert (model.moe.scale, model.residual_scale) == (2.5, 0.5)
    assert_computes_as_its_own_code(folder)
