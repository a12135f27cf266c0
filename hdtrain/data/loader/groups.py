"""Which sources of a blend share a validation curve, and what that curve is called."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath

from hdtrain.data.indexed.shards import SHARDS_SUFFIX
from hdtrain.data.indexed.writer import OUTPUT_SUFFIXES
from hdtrain.data.read.formats import SUFFIXES
from hdtrain.data.read.opening import COMPRESSED_SUFFIXES
from hdtrain.data.read.sources import Source
from hdtrain.errors import without_secrets

MOST_GROUPS = 24
_ENDINGS = (*SUFFIXES, *COMPRESSED_SUFFIXES, *OUTPUT_SUFFIXES, SHARDS_SUFFIX, "_text_document")
_NO_PART_OF_A_NAME = re.compile(rf"\[.*?\]|({'|'.join(map(re.escape, _ENDINGS))})+([*?].*)?$", re.IGNORECASE)

Groups = dict[tuple[str, str], list[int]]  # a path and a text field → the places of their sources


def named_groups(sources: Sequence[Source], sizes: Sequence[int], taken: Collection[str] = ()) -> dict[str, list[int]]:
    """The places of each group's sources. Empty if all are one group. No weight enters, and no name is `taken`."""
    groups = _grouped(sources, sizes)
    words, named = [_words(*key) for key in groups], dict[str, list[int]]()
    for own, places in zip(words, groups.values(), strict=True):
        namesakes = [each for each in words if each[0] == own[0]]
        # Of the folders, only the nearest that tells namesakes apart: the others are the machine's.
        telling = (word for at, word in enumerate(own) if any(each[at : at + 1] != [word] for each in namesakes))
        name = stem = f"{next(telling, '')}-{own[0]}".lstrip("-")
        number = 1
        while name in named or name in taken:
            name = f"{stem}-{(number := number + 1)}"
        named[name] = places
    return named


def _grouped(sources: Sequence[Source], sizes: Sequence[int]) -> Groups:
    """As they were listed. Where that gives one group or too many, by their names without numbers, or by folder."""

    def by(path_of: Callable[[Source], str]) -> Groups:
        groups: Groups = {}
        for at, source in enumerate(sources):
            groups.setdefault((path_of(source), source.text_field or ""), []).append(at)
        return groups

    listed = by(lambda source: source.glob or source.name)
    unnumbered = by(lambda source: re.sub(r"(?<![A-Za-z\d])\d+|\d{2,}", "", source.name))
    for groups in (listed, unnumbered, by(lambda source: str(PurePath(source.name).parent))):
        if 1 < len(groups) <= MOST_GROUPS:
            return groups
    if len(listed) <= 1 or len(unnumbered) == 1:
        return {}
    keys = sorted(listed, key=lambda key: -sum(sizes[at] for at in listed[key]))
    others = [at for key in keys[MOST_GROUPS - 1 :] for at in listed[key]]
    return {key: listed[key] for key in keys[: MOST_GROUPS - 1]} | {("others", ""): others}


def _words(path: str, text_field: str) -> list[str]:
    """The parts of a path, from the last, in the letters that data.valid_sets allows. The first has the field."""
    parts = (_NO_PART_OF_A_NAME.sub("", part) for part in reversed(without_secrets(path).split("/")))
    last, *folders = [word for word in map(_plain, parts) if word] or ["text"]
    return [_plain(f"{last}-{text_field}"), *folders]


def _plain(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-_")
