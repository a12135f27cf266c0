"""Hydra's composition of the files in configs/ and the overrides into one typed configuration."""

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hdtrain.config.convert import as_literal, flatten, from_dict
from hdtrain.config.fields import settings
from hdtrain.config.limits import check_limits
from hdtrain.config.overrides import DEFAULT_GROUPS, OPTIONAL_GROUPS, check_key, did_you_mean, key_of, normalize, quoted
from hdtrain.config.schema import ChainConfig, Config
from hdtrain.config.user_files import SCHEME, SUFFIXES
from hdtrain.errors import UserError, require

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the files inside the package; a checkout has them beside it.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_INHERITED = "_from_checkpoint"
_SCHEMA_DEFAULTS = flatten(Config())
_composed: dict[str, bytes] = {}

# Where neither a file nor an override sets one of these, it is chosen for the job: see run/defaults.py.
OPEN_KEYS = (
    *("data.train", "data.seq_len", "train.global_batch", "data.valid_sequences", "train.valid_every"),
    *("optim.schedule_over", "optim.warmup", "stage.lr_factor", "stage.tokens", "lora.train_head"),
)


@dataclass
class _Files(Config):
    fallback: dict[str, Any] = field(default_factory=dict)  # for open keys, where nothing is chosen


def _schema() -> DictConfig:
    node: DictConfig = OmegaConf.structured(_Files)
    for key in OPEN_KEYS:
        OmegaConf.update(node, key, MISSING, merge=False)
    return node


ConfigStore.instance().store(name="schema", node=_schema())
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


@dataclass(frozen=True)
class Draft:
    """One stage's configuration, and which of its keys the user has left open."""

    config: Config
    open: frozenset[str]
    typed_keys: frozenset[str]  # on the command line
    fallback: dict[str, Any]
    _composed: bytes
    _filled: dict[str, Config] = field(default_factory=dict)

    def filled(self, chosen: Mapping[str, Any]) -> Config:
        """With `chosen` for its open keys, also where other keys refer to them."""
        changed = {key: chosen[key] for key in sorted(self.open & {*chosen})}
        changed = {key: value for key, value in changed.items() if value != attrgetter(key)(self.config)}
        if changed and repr(changed) not in self._filled:
            self._filled[repr(changed)] = _typed(pickle.loads(self._composed), self.typed_keys, changed)[0]
        return self._filled.get(repr(changed), self.config)


def compose(
    overrides: Sequence[str], *, inherited: dict[str, Any] | None = None, config_dir: Path | None = None
) -> Config:
    """The configuration of one stage, with the fallback of each open key."""
    return draft(overrides, inherited=inherited, config_dir=config_dir).config


def draft(
    overrides: Sequence[str], *, inherited: dict[str, Any] | None = None, config_dir: Path | None = None
) -> Draft:
    """`inherited` takes the place of a model preset: what init.checkpoint says of itself, still open to overrides."""
    overrides = normalize(overrides)
    require(config_dir is None or config_dir.is_dir(), f"--config-dir {config_dir} is not a folder.")
    for override in overrides:
        group, choice = key_of(override), override.partition("=")[2]
        if group in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS):
            _check_choice(group, choice, config_dir)
    # Hydra merges appended groups in the order typed. An experiment must win over the stage wherever it stands.
    groups = {key_of(item): item for item in overrides if key_of(item) in OPTIONAL_GROUPS}
    for item in overrides:
        if (group := key_of(item)) in ("experiment", "recipe"):
            require(item == groups[group], f"Give one {group}: {groups[group][1:]} would replace {item[1:]}.")
    choices = [groups[name] for name in OPTIONAL_GROUPS if name in groups]
    choices += [item for item in overrides if key_of(item) in DEFAULT_GROUPS]
    values = [item for item in overrides if key_of(item) not in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS)]
    try:
        composed = _of_files(choices, inherited, config_dir)
        for parsed in OverridesParser.create().parse_overrides(values):
            OmegaConf.update(composed, parsed.key_or_group, parsed.value(), force_add=parsed.is_force_add())
        stored, typed_keys = pickle.dumps(composed), frozenset(map(key_of, overrides))
        config, open_keys = _typed(composed, typed_keys, {})
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(_explain(error)) from error
    check_limits(config)
    require(config.chain == ChainConfig(), "hdtrain works out the keys under `chain`. Take them out of your file.")
    return Draft(config, open_keys, typed_keys, flatten(OmegaConf.to_container(composed.fallback)), stored)


def _of_files(choices: list[str], inherited: dict[str, Any] | None, config_dir: Path | None) -> DictConfig:
    """A command asks for the same files many times, and Hydra is slow. Only a user's files can change meanwhile."""
    key = repr((choices, inherited))
    if config_dir or key not in _composed:
        if inherited is not None:
            ConfigStore.instance().store(group="model", name=_INHERITED, node=as_literal(inherited), package="_global_")
            choices = [*choices, f"model={_INHERITED}"]
        folders = [*([f"{SCHEME}://{config_dir.resolve()}"] if config_dir else []), f"file://{CONFIG_DIR}"]
        with _own_hydra():
            composed = hydra.compose("train", [*choices, f"hydra.searchpath=[{','.join(map(quoted, folders))}]"])
        if config_dir:
            return composed
        _composed[key] = pickle.dumps(composed)  # the quickest way to copy one
    return cast(DictConfig, pickle.loads(_composed[key]))


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A process has one Hydra, and a program that calls `hdtrain.train` may be using it."""
    programs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        # A package without config files. `hydra.initialize` would read the source of the whole stack.
        with hydra.initialize_config_module(__package__, version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = programs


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


def _typed(
    composed: DictConfig, typed_keys: frozenset[str], chosen: Mapping[str, Any]
) -> tuple[Config, frozenset[str]]:
    for name, keys in composed.stages.items():
        require(isinstance(keys, DictConfig), f"stages.{name} must hold keys, such as stages.{name}.optim.lr.")
        for key in flatten(OmegaConf.to_container(keys)):
            check_key(key)
            require(
                not key.startswith(("run.", "init.", "stages.", "stage.name", "stage.streams")),
                f"stages.{name}.{key} cannot be set for one stage.",
            )
    name, unresolved = composed.stage.name, flatten(OmegaConf.to_container(composed))
    missing = {key for key in OPEN_KEYS if unresolved.get(key) == MISSING}
    own = {key for key in OPEN_KEYS if any(f"{each}.".startswith(f"stages.{name}.{key}.") for each in unresolved)}
    # Files write null for text that is the user's to name.
    open_keys = (missing | {"data.train"} if unresolved.get("data.train", "") is None else missing) - own
    fallbacks = _SCHEMA_DEFAULTS | flatten(OmegaConf.to_container(composed.fallback))
    for key, value in {**{key: fallbacks[key] for key in missing}, **chosen}.items():
        OmegaConf.update(composed, key, as_literal(value), merge=False)
    if name in composed.stages:
        for key, value in flatten(as_literal(OmegaConf.to_container(composed.stages[name], resolve=True))).items():
            # A stage's own value wins, except one from a file against a key on the command line.
            if key not in typed_keys or f"stages.{name}.{key}" in typed_keys:
                OmegaConf.update(composed, key, value, merge=False)
    for key, _, rule in settings(Config()):
        # YAML reads a bare on or off as a boolean.
        if "on" in rule.choices and (value := OmegaConf.select(composed, key)) in ("True", "False"):
            OmegaConf.update(composed, key, "on" if value == "True" else "off")
    values: Any = OmegaConf.to_container(composed, resolve=True)
    del values["fallback"]
    return from_dict(Config, values), frozenset(open_keys)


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
