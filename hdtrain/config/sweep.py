"""`--multirun`: from overrides with several values to one command line for each combination."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, product
from math import prod
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Transformer
from hydra.errors import HydraException

from hdtrain.config.checks import check_places
from hdtrain.config.compose import compose, options
from hdtrain.config.convert import as_literal
from hdtrain.config.overrides import DEFAULT_GROUPS, OPTIONAL_GROUPS, VERBATIM_KEYS, key_of, quoted
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.files import url_below

MOST_RUNS = 1000
LONGEST_NAME = 200  # file systems take 255 bytes
_SHARED_KEYS = ("run.dir", "data.cache_dir", "checkpoint.mirror")


def expand_sweep(overrides: Sequence[str], config_dir: Path | None = None) -> list[list[str]]:
    """The complete overrides of each combination, with a sub-folder for it and a data cache for all.

    A folder's name depends on its own values alone, so a sweep that is run again with more values resumes.
    """
    values = [_values(override, config_dir) for override in overrides]
    keys = [key_of(override) for override in overrides]
    swept = sorted((key, at) for at, key in enumerate(keys) if len(values[at]) > 1)
    require(swept, "--multirun needs a key with several values, such as train.seed=1,2,3.")
    for key, _ in swept:
        require(keys.count(key) == 1, f"{key} is swept, but given twice. Put all its values in one {key}=a,b.")
    require(prod(map(len, values)) <= MOST_RUNS, f"This sweep has more than {MOST_RUNS} runs. Sweep fewer values.")

    combinations = list(product(*values))
    names = [_folder_name([(key, chosen[at]) for key, at in swept]) for chosen in combinations]
    name, count = Counter(names).most_common(1)[0]
    require(count == 1, f"{count} runs of this sweep would share the folder {name}. Give each value once.")

    runs = []
    for name, chosen in zip(names, combinations, strict=True):
        run = [f"{override.partition('=')[0]}={value}" for override, value in zip(overrides, chosen, strict=True)]
        config = compose(run, config_dir=config_dir)
        require(config.run.dir, "run.dir is empty. Name the folder that will hold the sweep.")
        check_places(config)
        root = Path(config.run.dir)
        run = placed_below(run, config, name)
        runs.append(run if config.data.cache_dir else [*run, path_override("data.cache_dir", root / ".cache")])
    return runs


def placed_below(overrides: Sequence[str], config: Config, name: str) -> list[str]:
    """With a sub-folder of the run.dir of `config`, and of its mirror."""
    own = [path_override("run.dir", Path(config.run.dir) / name)]
    if config.checkpoint.mirror:
        own.append(path_override("checkpoint.mirror", url_below(config.checkpoint.mirror, name)))
    return [override for override in overrides if key_of(override) not in map(key_of, own)] + own


def path_override(key: str, path: Path | str) -> str:
    text = as_literal(str(path))  # it has been resolved once already
    return f"{key}={quoted(text) if _is_hydra_syntax(text) else text}"


def _is_hydra_syntax(value: str) -> bool:
    return value.startswith(("[", "{", "'", '"'))


def _values(override: str, config_dir: Path | None) -> list[str]:
    require("=" in override, f"{override!r} is not an override. Write key=value, such as train.seed=1,2.")
    key, value = key_of(override), override.partition("=")[2]
    setting = key.split(".", 2)[-1] if key.startswith("stages.") else key
    if key in _SHARED_KEYS:
        return [value]
    if setting in VERBATIM_KEYS and not _is_hydra_syntax(value):
        return value.split(",")
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        shown = redacted(value, key)
        raise UserError(f"Cannot read the values of {key}: {shown}. Separate them by commas: {key}=a,b.") from error
    if not parsed.is_sweep_override():
        return [value]
    require(parsed.is_discrete_sweep(), f"{key}={value} has no list of values. Write a,b,c or range(first,end).")
    if isinstance(pattern := parsed.value(), Glob):
        require(key in (*DEFAULT_GROUPS, *OPTIONAL_GROUPS), f"glob() chooses config files, but {key} is no group.")
        found = pattern.filter(options(key, config_dir))
    else:
        items = islice(parsed.sweep_iterator(Transformer.encode), MOST_RUNS + 1)
        found = [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
    require(found, f"{key}={value} gives no value.")
    return found


def _folder_name(choices: Sequence[tuple[str, str]]) -> str:
    """Such as hd.layout=count_1+train.seed=2: no character that a shell, Slurm or a later sweep would read."""
    shown = [(key, redacted(value, key)) for key, value in choices]
    name = "+".join(f"{key}={re.sub(r'[^A-Za-z0-9.-]+', '_', value).strip('_')}" for key, value in shown)
    lost = any(re.search(r"[^A-Za-z0-9.:_-]", value) for _, value in shown)
    if lost or len(name) > LONGEST_NAME:
        name = f"{name[:LONGEST_NAME]}-{hashlib.sha256(repr(choices).encode()).hexdigest()[:6]}"
    return name
