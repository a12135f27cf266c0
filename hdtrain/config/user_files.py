"""The files of --config-dir, read as people type them. Hydra's own reader would misplace or ignore some."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from hdtrain.config.overrides import DEFAULT_GROUPS, KEYS, OPTIONAL_GROUPS, check_key
from hdtrain.config.shapes import check_shape, holds_keys
from hdtrain.errors import UserError, prefixed, require, warn_once

SCHEME = "typed"
SUFFIXES = (".yaml", ".yml")
_GLOBAL = "_global_"


class UserFiles(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def _files(self, name: str) -> list[Path]:
        stem = re.sub(r"\.ya?ml$", "", name)
        return [path for suffix in SUFFIXES if (path := Path(self.path, stem + suffix)).is_file()]

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path, *others = self._files(config_path)
        for other in others:
            require(other.read_bytes() == path.read_bytes(), f"{path} and {other.name} differ. Keep only one of them.")
        with prefixed(path):
            values, package = _read(path, config_path.partition("/")[0])
        return ConfigResult(self.provider, f"{SCHEME}://{self.path}", OmegaConf.create(values), {"package": package})


SourcesRegistry.instance().register(UserFiles)


def _read(path: Path, group: str) -> tuple[Any, str | None]:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise UserError("these bytes are not text. Save the file as UTF-8.") from error
    values = _parsed(text)
    header = re.search(r"(?m)^\s*#+\s*@package:?[ \t]+(\S+)", text)
    package = header and (_GLOBAL if header[1].strip("_") == "global" else header[1])
    if group not in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS):  # a part that another file includes
        return values, package
    require(isinstance(values, dict), "it holds no keys. Write each as `key: value`, with a space after the colon.")
    defaults = {name: values.pop(name) for name in ["defaults"] if name in values}
    if values.pop("hydra", None):
        warn_once(f"{path}: the keys under `hydra` have no effect. The run's folder is run.dir.")
    if package is None and list(values) == [group] and isinstance(values[group], dict):
        values = values[group]  # as global keys, it would move the files that it includes too
    tops = {str(key).partition(".")[0] for key in values}
    own = {key.split(".")[1] for key in KEYS if key.startswith(f"{group}.")}
    if package is None and (group == "experiment" or (not tops <= own and any(map(holds_keys, tops - own)))):
        package = _GLOBAL
    if package in (None, _GLOBAL):
        values = _nested(values, "" if package else f"{group}.")
    return defaults | values, package


def _parsed(text: str) -> Any:
    loader = get_yaml_loader()
    # YAML 1.1 reads 12:00:00 in base 60, and 010 in base 8.
    loader.add_constructor(
        "tag:yaml.org,2002:int",
        lambda self, node: node.value if re.search(r":|^0\d", node.value) else self.construct_yaml_int(node),
    )
    try:
        documents = [each for each in yaml.load_all(text.replace("\xa0", " "), loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UserError(f"{line}not YAML ({error.problem}).{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"not YAML ({str(error).splitlines()[0]}).") from error
    require(len(documents) < 2, "it holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else {}


def _nested(values: dict[Any, Any], prefix: str) -> Any:
    """With `optim.lr: 1` as the command line means it."""
    nested, seen = OmegaConf.create(), set()
    for key, value in _settings(values, prefix):
        require(key not in seen, f"{key} is set twice.")
        seen.add(key)
        OmegaConf.update(nested, key.removeprefix(prefix), value)
    return OmegaConf.to_container(nested)


def _settings(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each whole key with its value, checked. A section that is left empty gives none."""
    for name, value in values.items():
        key = prefix + str(name)
        setting = "".join(key.split(".", 2)[2:]) if key.startswith("stages.") else key  # "" is a whole stage
        if setting:
            check_key(setting)
        if not setting or holds_keys(setting):
            if value is None or isinstance(value, dict):
                yield from _settings(value or {}, f"{key}.")
                continue
            if isinstance(value, str) and "${" not in value:
                require(not re.search("[:=]", value), f"under {key}, write `key: value`, with a space after the colon.")
                is_group = key in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS)
                require(not is_group, f"{key} holds keys here. Choose the file on the command line: {key}={value}.")
        check_shape(setting, value)
        yield key, value
