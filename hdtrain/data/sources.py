"""What `data.train` and `data.valid` name: weighted sources, each some files or an indexed prefix."""

import glob
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hdtrain.data.records import BUILTIN, SUFFIXES, builtin_files
from hdtrain.errors import UserError, require


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None = None  # None is in proportion to its tokens

    @property
    def indexed_prefix(self) -> str | None:
        prefix = str(Path(self.name).expanduser()).removesuffix(".bin").removesuffix(".idx")
        return prefix if Path(prefix + ".idx").is_file() else None

    def files(self) -> list[Path]:
        """The raw files, in an order that does not depend on the file system."""
        if self.name == BUILTIN:
            return builtin_files()
        path = Path(self.name).expanduser()
        if path.is_file():
            return [path]
        matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        require(matches, f"There is no file or folder {self.name}.")
        files = [file for match in matches for file in (_files_under(match) if match.is_dir() else [match])]
        require(files, f"{self.name} holds no file that ends in {', '.join(SUFFIXES)}.")
        return files


def _files_under(folder: Path) -> list[Path]:
    found = glob.glob("**", root_dir=folder, recursive=True)  # leaves out hidden files, and follows links
    return [folder / name for name in sorted(found) if name.lower().endswith(SUFFIXES) and (folder / name).is_file()]


def parse_sources(key: str, value: Any) -> list[Source]:
    """`value` is a path, a list of paths, of {path, weight}, or of weights and paths in turn, as Megatron has it."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) % 2 == 0 and all(isinstance(entry, int | float) for entry in entries[::2]):
        entries = [{"weight": weight, "path": path} for weight, path in zip(entries[::2], entries[1::2], strict=True)]
    require(value and entries, f"{key} is empty. Name a file, a folder or an indexed prefix.")
    sources = [_parse_source(key, entry) for entry in entries]
    require(len({source.weight is None for source in sources}) == 1, f"{key} weights only some sources. Weight all.")
    require(any(source.weight != 0 for source in sources), f"{key} gives every source the weight 0.")
    for source in sources:
        try:
            if source.indexed_prefix is None:
                source.files()
        except UserError as error:
            raise UserError(f"{key}: {error}") from error
    return [source for source in sources if source.weight != 0]


def _parse_source(key: str, entry: Any) -> Source:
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
    return Source(path, weight)
