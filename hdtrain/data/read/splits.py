"""Which files of a dataset are held out, as their names say."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from hdtrain.data.read.opening import content_suffix, without_compression

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), TEST),
}


def split_named(name: str) -> str | None:
    """As the Hub reads names: a word between digits or punctuation. With both kinds of word, it is for training."""
    found = [_WORDS[word] for word in re.split(r"[\W\d_]+", name.lower()) if word in _WORDS]
    return TRAIN if TRAIN in found else next(iter(found), None)


def splits_of(found: Mapping[Path, PurePath]) -> dict[Path, str | None]:
    """`found` gives each file's path below where the search began.

    In a manual or in source code, "test" is a word like any other. So plain text is held out only beside a
    training split, or as test.txt.
    """
    splits, prose = {}, []
    for file, below in found.items():
        if (suffix := content_suffix(file)) in (".py", ".md", ".rst"):
            splits[file] = _WORDS.get(below.parts[0].lower())
        else:
            splits[file] = split_named(str(below))
        name = without_compression(file).stem.lower()
        if suffix in (".py", ".md", ".rst") or (suffix in (".txt", ".text") and name not in _WORDS):
            prose.append(file)
    return splits if TRAIN in splits.values() else splits | dict.fromkeys(prose)
