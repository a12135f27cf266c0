"""What a key may hold, declared beside the key. A number with no such declaration must be above zero."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, cast, get_args, get_origin, get_type_hints

from hdtrain.config.resume_rules import MayChange


@dataclass(frozen=True)
class Rule:
    choices: tuple[str | bool, ...] = ()
    may_be_zero: bool = False
    at_most_one: bool = False
    below_one: bool = False
    verbatim: bool = False  # a path or a name: taken from the command line as typed
    may_be_url: bool = False  # any other key refuses one, as it would pass for a local path
    is_input: bool = False  # a path that is only read, and so may be a store's URL
    secret: bool = False  # never stored or shown

    @property
    def typed_choices(self) -> list[str]:
        return [str(choice).lower() if isinstance(choice, bool) else choice for choice in self.choices]


# The metadata of a list that is handed to another program.
FREE_TEXT = {"rule": Rule(may_be_url=True)}
SECRET = {"rule": Rule(may_be_url=True, secret=True)}


def _ruled(default: Any, rule: Rule) -> Any:
    return field(default=default, metadata={"rule": rule})


def choice(*choices: str | bool, compare: bool = True) -> Any:
    """The first is the default."""
    return field(default=choices[0], compare=compare, metadata={"rule": Rule(choices=choices)})


def from_zero(default: float | None) -> Any:
    return _ruled(default, Rule(may_be_zero=True))


def fraction(default: float, *, below_one: bool = False) -> Any:
    return _ruled(default, Rule(may_be_zero=True, at_most_one=True, below_one=below_one))


def verbatim(default: str | None = None, *, may_be_url: bool = False) -> Any:
    return _ruled(default, Rule(verbatim=True, may_be_url=may_be_url))


def path_or_url() -> Any:
    return _ruled(None, Rule(verbatim=True, is_input=True))


def paths_or_urls() -> Any:
    return field(default_factory=dict, metadata={"rule": Rule(is_input=True)})


@dataclass(frozen=True)
class Declaration:
    kind: Any  # the type, which for a section is a dataclass
    rule: Rule
    may_change: MayChange


@cache
def declarations(section: Any, inherited: MayChange = MayChange.AT_ANY_STEP) -> dict[str, Declaration]:
    """Of every key and section under the dataclass `section`."""
    hints, found = get_type_hints(section, include_extras=True), {}
    for entry in fields(section):
        hint = hints[entry.name]
        kind, may_change = get_args(hint) if get_origin(hint) is Annotated else (hint, inherited)
        found[entry.name] = Declaration(kind, entry.metadata.get("rule", Rule()), may_change)
        if is_dataclass(kind):
            found |= {f"{entry.name}.{key}": each for key, each in declarations(cast(type, kind), may_change).items()}
    return found


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Rule]]:
    """The key, value and rule of everything in a configuration or in a section of one."""
    for key, declared in declarations(section.__class__).items():
        if not is_dataclass(declared.kind):
            yield prefix + key, attrgetter(key)(section), declared.rule
