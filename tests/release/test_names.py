"""The public names of every release still work."""

import argparse
import inspect
import json
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from hdtrain.config.compose import CONFIG_DIR
from hdtrain.config.fields import settings
from hdtrain.config.schema import Config
from hdtrain.serving.app import Routes

RELEASES = {path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/names.json")}


@pytest.fixture(params=sorted(RELEASES))
def names(request):
    return RELEASES[request.param]


def test_python_names_take_the_arguments_that_they_took(names):
    for name, released in names["python"].items():
        found = resolve_name(name)
        if released:
            parameters = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
            assert [each.name for each in parameters if each.name in released] == released, name
            later = [each for each in parameters if each.name not in released]
            assert all(each.default is not each.empty for each in later), name
            assert all(each.kind is each.KEYWORD_ONLY or each not in parameters[: len(released)] for each in later), (
                name
            )


def test_commands_keep_their_flags(names):
    for command, flags in names["commands"].items():
        parser = argparse.ArgumentParser()
        import_module(f"hdtrain.cli.{command}").add_arguments(parser)
        assert set(flags) <= set(parser._option_string_actions), command


def test_keys_keep_their_choices_and_config_files_their_names(names):
    choices = {key: set(rule.choices) for key, _, rule in settings(Config())}
    assert all(set(released) <= choices[key] for key, released in names["keys"].items())
    assert all((CONFIG_DIR / name).is_file() for name in names["configs"])


def test_the_server_keeps_its_routes():
    routes = Routes(SimpleNamespace(context=8), "model", None).application().router.routes()
    served = [[route.method, route.resource.canonical] for route in routes]
    assert all(route in served for route in RELEASES["53c2618"]["routes"])
