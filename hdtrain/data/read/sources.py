"""What `data.train` and `data.valid` name: weighted sources, each some files, an indexed prefix or its shards."""

import glob
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from hdtrain.data.indexed.shards import SHARDS_SUFFIX, ShardSet, is_shard_folder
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
    text_field: str | None = None  # None is data.text_field

    @property
    def label(self) -> str:
        """A blend may take several fields of one file."""
        return f"{self.name} ({self.text_field})" if self.text_field else self.name

    @cached_property
    def shards(self) -> ShardSet | None:
        path = Path(self.name).expanduser()
        if not is_shard_folder(path) and (self.name.endswith("/") or path.is_file()):
            return None
        if shards := ShardSet.read(str(path).removesuffix(SHARDS_SUFFIX)):
            whole = shards.prefix + ".idx"
            require(not Path(whole).exists(), f"Both {whole} and {shards.folder} are {shards.prefix}. Move one away.")
        return shards

    @cached_property
    def indexed_prefix(self) -> str | None:
        """Where `web` is both a prefix and a folder, `web/` names the folder."""
        if self.shards:
            return self.shards.prefix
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
            metadata = Metadata.read(self.shards.shard_prefix(0) if self.shards else self.indexed_prefix)
            return not (metadata and metadata.vocabulary)
        parser = replace(parser, text_field=self.text_field or parser.text_field)
        for _, record in islice(
            records(self.files()[0], parser.fields, plain_text=True, on_read=lambda count: None), 100
        ):
            with suppress(BadRecord):
                return isinstance(parser(record), list)
        return False

    def real_paths(self) -> list[Path]:
        if self.shards:
            return [self.shards.folder.resolve()]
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
    """`value` is a path, a list of paths, of {path, weight, text_field}, or of weights and paths in turn."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) % 2 == 0 and all(isinstance(entry, int | float) for entry in entries[::2]):
        entries = [{"weight": weight, "path": path} for weight, path in zip(entries[::2], entries[1::2], strict=True)]
    require(value and entries, f"{key} is empty. Name a file, a folder or an indexed prefix.")
    parsed = (_parse_source(key, entry, run_dir) for entry in entries)
    sources = [replace(source, training=training, held_out=frozenset(held_out)) for source in parsed]
    require(len({source.weight is None for source in sources}) == 1, f"{key} weights only some sources. Weight all.")
    require(any(source.weight != 0 for source in sources), f"{key} gives every source the weight 0.")
    with prefixed(key):
        sources = [each for source in sources for each in _prefixes(source) or [source]]
        for source in sources:
            if source.indexed_prefix is None:
                source.files()
            else:
                require(not source.text_field, f"{source.name} is tokenised already. Take out its text_field.")
    sources = [source for source in sources if source.weight != 0]
    for shards in filter(None, (source.shards for source in sources)):
        shards.whole()
    return sources


def _prefixes(source: Source) -> list[Source]:
    """Those of a glob that matches indexed data and nothing else, or of a folder with shards and nothing else."""
    pattern = Path(source.name).expanduser()
    if pattern.is_dir() and not source.indexed_prefix:
        if not any(map(is_shard_folder, matches := sorted(pattern.glob("[!.]*")))):
            return []
    elif glob.escape(source.name) == source.name or pattern.exists():
        return []
    else:
        names = glob.glob(str(pattern), recursive=True) or glob.glob(f"{pattern}.idx", recursive=True)
        sharded = glob.glob(str(pattern).removesuffix(".bin").removesuffix(".idx") + SHARDS_SUFFIX, recursive=True)
        matches = [*map(Path, names), *filter(is_shard_folder, map(Path, sharded))]
    sets = _shard_folders(source.name, matches)
    files = [path for path in matches if sets.isdisjoint((path, *path.parents))]
    files = [path for path in files if "**" not in source.name or not path.is_dir()]
    if any(file.suffix not in OUTPUT_SUFFIXES for file in files):
        return []
    prefixes = {f"{file.with_suffix('')}.bin" for file in files if file.suffix in (".bin", ".idx")}
    found = sorted(prefixes | set(map(str, sets)))
    kept, _ = choose_split(pattern, list(map(Path, found)), source.split)
    kept = [file for file in kept if not source.held_out or file.resolve() not in source.held_out] or kept
    if others := sorted(set(map(Path, found)) - set(kept)):
        warn_once(f"Left out of {source.name}, as no {source.split} data (name them to read them): {some_of(others)}.")
    return [replace(source, name=str(file), glob=source.name) for file in kept]


def _shard_folders(pattern: str, matches: Collection[Path]) -> set[Path]:
    """Those that a glob matches, or whose shards it does."""
    folders = set(filter(is_shard_folder, {*matches, *(path.parent for path in matches)}))
    for folder in folders.difference(matches):
        matched = {path.stem for path in matches if path.parent == folder}
        require(
            all(path.stem in matched for path in folder.glob("*.idx")),
            f"{pattern} matches only some shards of {folder.with_suffix('')}. Give that name for all of them.",
        )
    return folders


def _parse_source(key: str, entry: Any, run_dir: Path | None) -> Source:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    path, weight, text_field = entry.get("path"), entry.get("weight"), entry.get("text_field")
    require(
        isinstance(path, str) and path and set(entry) <= {"path", "weight", "text_field"},
        f"{key} has the entry {entry}. Give a path, or {{path: …, weight: …, text_field: …}}.",
    )
    require(
        weight is None or (isinstance(weight, int | float) and 0 <= weight < math.inf),
        f"{key} gives {path} the weight {weight!r}. Use a number from 0 up.",
    )
    require(
        text_field is None or (isinstance(text_field, str) and text_field),
        f"{key} gives {path} the text_field {text_field!r}. Name a field; a number needs quotes.",
    )
    return Source(path, weight, run_dir, text_field=text_field)
