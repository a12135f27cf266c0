"""Hydra's composition of the files in configs/ and the overrides into one typed configuration."""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hdtrain.config.convert import as_literal, flatten, from_dict
from hdtrain.config.fields import settings
from hdtrain.config.limits import check_limits
from hdtrain.config.overrides import DEFAULT_GROUPS, OPTIONAL_GROUPS, check_key, did_you_mean, key_of, normalize, quoted
from hdtrain.config.schema import Config
from hdtrain.config.user_files import SCHEME, SUFFIXES
from hdtrain.errors import UserError, require, warn_once

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the files inside the package; a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_INHERITED = "_from_checkpoint"
_composed: dict[str, bytes] = {}

ConfigStore.instance().store(name="schema", node=Config)
# From the store, so that the folders can be searched with the user's first.
ConfigStore.instance().store(name="train", node=OmegaConf.load(CONFIG_DIR / "train.yaml"))


def options(group: str, config_dir: Path | None = None) -> list[str]:
    folders = [CONFIG_DIR] if config_dir is None else [CONFIG_DIR, config_dir]
    return sorted(
        {
            str(path.relative_to(folder / group).with_suffix(""))
            for folder in folders
            for path in (folder / group).rglob("*")
            if path.suffix in SUFFIXES and not path.name.startswith("_")
        }
    )


def compose(
    overrides: Sequence[str], *, inherited: dict[str, Any] | None = None, config_dir: Path | None = None
) -> Config:
    """The configuration of one stage.

    `inherited` takes the place of a model preset: what init.checkpoint says of itself, still open to overrides.
    """
    overrides = normalize(overrides)
    require(config_dir is None or config_dir.is_dir(), f"--config-dir {config_dir} is not a folder.")
    for override in overrides:
        group, choice = key_of(override), override.partition("=")[2]
        if group in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS):
            _check_choice(group, choice, config_dir)
    # Hydra merges appended groups in the order typed. An experiment must win over the stage wherever it stands.
    groups = {key_of(item): item for item in overrides if key_of(item) in OPTIONAL_GROUPS}
    for item in overrides:
        if (group := key_of(item)) in ("experiment", "recipe") and item != groups[group]:
            warn_once(f"{item[1:]} has no effect, as {groups[group][1:]} replaces it. Only one is read.")
    choices = [groups[name] for name in OPTIONAL_GROUPS if name in groups]
    choices += [item for item in overrides if key_of(item) in DEFAULT_GROUPS]
    values = [item for item in overrides if key_of(item) not in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS)]
    try:
        composed = _of_files(choices, inherited, config_dir)
        for parsed in OverridesParser.create().parse_overrides(values):
            OmegaConf.update(composed, parsed.key_or_group, parsed.value(), force_add=parsed.is_force_add())
        config = _typed(composed, {key_of(item) for item in overrides})
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error)) from error
    check_limits(config)
    return config


def _of_files(choices: list[str], inherited: dict[str, Any] | None, config_dir: Path | None) -> DictConfig:
    """A command asks for the same files many times, and Hydra is slow. Only a user's files can change meanwhile."""
    key = repr((choices, inherited))
    if config_dir or key not in _composed:
        if inherited is not None:
            ConfigStore.instance().store(group="model", name=_INHERITED, node=as_literal(inherited), package="_global_")
            choices = [*choices, f"model={_INHERITED}"]
        folders = [*([f"{SCHEME}://{config_dir.resolve()}"] if config_dir else []), f"file://{CONFIG_DIR}"]
        # A package without config files. `hydra.initialize` would read the source of the whole stack.
        with hydra.initialize_config_module(__package__, version_base="1.3"):
            composed = hydra.compose("train", [*choices, f"hydra.searchpath=[{','.join(map(quoted, folders))}]"])
        if config_dir:
            return composed
        _composed[key] = pickle.dumps(composed)  # the quickest way to copy one
    return cast(DictConfig, pickle.loads(_composed[key]))


def _check_choice(group: str, choice: str, config_dir: Path | None) -> None:
    if choice in (known := options(group, config_dir)):
        return
    places = (os.path.join(folder, choice + suffix) for folder in ("", config_dir or "") for suffix in SUFFIXES)
    misplaced = any(map(os.path.isfile, places))
    name = Path(choice).name
    hint = f" Put the file at DIR/{group}/{name}.yaml, and give --config-dir DIR {group}={name}." if misplaced else ""
    raise UserError(
        f"There is no {group} {choice!r}.{hint or did_you_mean(choice, known)} Choose from: {', '.join(known)}."
    )


def _typed(composed: DictConfig, typed_keys: set[str]) -> Config:
    for name, keys in composed.stages.items():
        require(isinstance(keys, DictConfig), f"stages.{name} must hold keys, such as stages.{name}.optim.lr.")
        for key in flatten(OmegaConf.to_container(keys)):
            check_key(key)
            require(
                not key.startswith(("run.", "init.", "stages.", "stage.name", "stage.streams")),
                f"stages.{name}.{key} cannot be set for one stage.",
            )
    if (name := composed.stage.name) in composed.stages:
        for key, value in flatten(as_literal(OmegaConf.to_container(composed.stages[name], resolve=True))).items():
            # A stage's own value wins, except one from a file against a key on the command line.
            if key not in typed_keys or f"stages.{name}.{key}" in typed_keys:
                OmegaConf.update(composed, key, value, merge=False)
    for key, _, rule in settings(Config()):
        # YAML reads a bare on or off as a boolean.
        if "on" in rule.choices and (value := OmegaConf.select(composed, key)) in ("True", "False"):
            OmegaConf.update(composed, key, "on" if value == "True" else "off")
    values: Any = OmegaConf.to_container(composed, resolve=True)
    return from_dict(Config, values)


def _explain(error: BaseException) -> str:
    """The innermost cause, without Hydra's and OmegaConf's trailers."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UserError):
            return str(cause)
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            check_key(str(cause.full_key).partition("[")[0])
            return f"{cause.full_key}: {str(cause).splitlines()[0]}."
        cause = cause.__cause__ or cause.__context__
    return " ".join(str(error).split("\n\n")[0].split())
