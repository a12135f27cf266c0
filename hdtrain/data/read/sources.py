"""What `data.train` and `data.valid` name: weighted sources, each some files or an indexed prefix."""

import glob
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from hdtrain.data.indexed.writer import OUTPUT_SUFFIXES, Metadata
from hdtrain.data.read.formats import records
from hdtrain.data.read.listing import Listing, choose_split, some_of
from hdtrain.data.read.records import BUILTIN, DocumentParser, builtin_files
from hdtrain.data.read.splits import TRAIN, VALIDATION
from hdtrain.data.read.values import BadRecord
from hdtrain.errors import prefixed, require, warn_once


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None = None  # None is in proportion to its tokens
    run_dir: Path | None = None  # never searched for data
    glob: str | None = None  # that named this prefix, and whose weight all its prefixes share
    training: bool = True
    held_out: frozenset[Path] = frozenset()  # the files of validation, which a search leaves out

    @cached_property
    def indexed_prefix(self) -> str | None:
        """Where `web` is both a prefix and a folder, `web/` names the folder."""
        path = Path(self.name).expanduser()
        if self.name.endswith("/") or (path.is_file() and path.suffix not in (".bin", ".idx")):
            return None
        prefix = str(path).removesuffix(".bin").removesuffix(".idx")
        if Path(prefix + ".idx").is_file():
            return prefix
        require(
            path.is_dir() or not Path(prefix + ".bin").is_file(),
            f"{prefix}.bin has no {prefix}.idx beside it, so it is not a finished dataset. Prepare it again.",
        )
        return None

    @property
    def split(self) -> str:
        return TRAIN if self.training else VALIDATION

    def begins_with_ids(self, parser: DocumentParser) -> bool:
        """Whether it holds ids that do not say which tokenizer made them."""
        if self.indexed_prefix:
            metadata = Metadata.read(self.indexed_prefix)
            return not (metadata and metadata.vocabulary)
        for _, record in islice(
            records(self.files()[0], parser.fields, plain_text=True, on_read=lambda count: None), 100
        ):
            with suppress(BadRecord):
                return isinstance(parser(record), list)
        return False

    def real_paths(self) -> list[Path]:
        paths = [Path(self.indexed_prefix + ".bin")] if self.indexed_prefix else self.files()
        return [path.resolve() for path in paths]

    def files(self, *, report: bool = False, is_new: bool = False) -> list[Path]:
        """The raw files. `report` logs which others were left out.

        A run that has begun goes on with what it read, so only a source that `is_new` to it can be refused.
        """
        if self.name == BUILTIN:
            return builtin_files()
        has_begun = bool(self.run_dir and any(self.run_dir.glob("*/step_*")))
        listing = Listing([self.name], self.run_dir, self.split, self.held_out, lenient=has_begun and not is_new)
        if report:
            listing.report()
        return listing.files


def parse_sources(
    key: str, value: Any, run_dir: Path | None = None, *, training: bool = True, held_out: Collection[Path] = ()
) -> list[Source]:
    """`value` is a path, a list of paths, of {path, weight}, or of weights and paths in turn, as Megatron has it."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) % 2 == 0 and all(isinstance(entry, int | float) for entry in entries[::2]):
        entries = [{"weight": weight, "path": path} for weight, path in zip(entries[::2], entries[1::2], strict=True)]
    require(value and entries, f"{key} is empty. Name a file, a folder or an indexed prefix.")
    parsed = (_parse_source(key, entry, run_dir) for entry in entries)
    sources = [replace(source, training=training, held_out=frozenset(held_out)) for source in parsed]
    require(len({source.weight is None for source in sources}) == 1, f"{key} weights only some sources. Weight all.")
    require(any(source.weight != 0 for source in sources), f"{key} gives every source the weight 0.")
    sources = [each for source in sources for each in _prefixes(source) or [source]]
    for source in sources:
        with prefixed(key):
            if source.indexed_prefix is None:
                source.files()
    return [source for source in sources if source.weight != 0]


def _prefixes(source: Source) -> list[Source]:
    """Those of a glob that matches indexed data, and nothing else."""
    pattern = Path(source.name).expanduser()
    if glob.escape(source.name) == source.name or pattern.exists():
        return []
    matches = glob.glob(str(pattern), recursive=True) or glob.glob(f"{pattern}.idx", recursive=True)
    files = [path for path in map(Path, matches) if "**" not in source.name or not path.is_dir()]
    if any(file.suffix not in OUTPUT_SUFFIXES for file in files):
        return []
    found = sorted({f"{file.with_suffix('')}.bin" for file in files if file.suffix in (".bin", ".idx")})
    kept, _ = choose_split(pattern, list(map(Path, found)), source.split)
    kept = [file for file in kept if not source.held_out or file.resolve() not in source.held_out] or kept
    if others := sorted(set(map(Path, found)) - set(kept)):
        warn_once(f"Left out of {source.name}, as no {source.split} data (name them to read them): {some_of(others)}.")
    return [replace(source, name=str(file), glob=source.name) for file in kept]


def _parse_source(key: str, entry: Any, run_dir: Path | None) -> Source:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    path, weight = entry.get("path"), entry.get("weight")
    require(
        isinstance(path, str) and path and set(entry) <= {"path", "weight"},
        f"{key} has the entry {entry}. Give a path, or {{path: …, weight: …}}.",
    )
    require(
        weight is None or (isinstance(weight, int | float) and 0 <= weight < math.inf),
        f"{key} gives {path} the weight {weight!r}. Use a number from 0 up.",
    )
    return Source(path, weight, run_dir)
