"""Prints docs/reference/keys.md, from the schema and the comment beside each key. `make docs` runs it."""

import inspect
import json
import re
from collections.abc import Iterator
from itertools import groupby

from hdtrain.config.compose import OPEN_KEYS
from hdtrain.config.fields import declarations, settings
from hdtrain.config.limits import LIMITS
from hdtrain.config.overrides import KEYS
from hdtrain.config.schema import Config

CHOSEN = "[chosen](../guides/training.md#budgets-and-learning-rates)"
INTRODUCTION = """# Keys

`make docs` writes this page from `hdtrain/config/`. A stage, model or experiment overrides some of these defaults: a
checkpoint's `config.yaml` shows what its run took. Type None as `null`.
"""


def comment(key: str) -> str:
    section, _, name = key.rpartition(".")
    source = inspect.getsource(declarations(Config)[section].kind if section else Config)
    if not (found := re.search(rf"^    {name}: .*?  # (.*)$", source, re.MULTILINE)):
        raise SystemExit(f"{key} needs a comment in the schema, and both must fit on one line.")
    return found[1]


def rows() -> Iterator[tuple[str, str, str]]:
    """Each key, its default, and its meaning."""
    for key, value, rule in settings(Config()):
        if key not in KEYS:
            continue
        listed = f". One of {', '.join(f'`{choice}`' for choice in rule.typed_choices)}" if rule.choices else ""
        listed += f". At most {LIMITS[key]:,}" if key in LIMITS else ""
        default = value if isinstance(value, str) and value else json.dumps(value)
        yield key, CHOSEN if key in OPEN_KEYS else f"`{default}`", comment(key) + listed


def page() -> str:
    lines = [INTRODUCTION]
    for section, keys in groupby(rows(), key=lambda row: row[0].partition(".")[0]):
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [*(f"| `{key}` | {default} | {meaning} |" for key, default, meaning in keys), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
