"""From files, folders and globs to the files that are read, and to an account of those that are not."""

import glob
import logging
import mimetypes
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from hdtrain.data.indexed.shards import SHARDS_SUFFIX, is_shard_folder
from hdtrain.data.indexed.writer import OUTPUT_SUFFIXES
from hdtrain.data.read.formats import CSV_SUFFIXES, RECORD_SUFFIXES, SUFFIXES
from hdtrain.data.read.opening import content_suffix, without_compression
from hdtrain.data.read.splits import TEST, TRAIN, VALIDATION, split_named, splits_of
from hdtrain.errors import UserError, require
from hdtrain.files import any_path, glob_matches, is_url

_DATASET_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_DATASET_NOTES = ("readme", "license", "licence")
_TWICE = "met a second time"
_TOKENISED = "tokenised already (give each prefix to data.train)"
_TOKENISED_IN_STORE = "tokenised already, and read only from a disk (copy the files there, and give that prefix)"
# A copy in another form, or a held-out split, may well be larger than the text beside it, but not by so much.
_MOST_OF_A_COPY = 10
_FILE_TYPES = mimetypes.MimeTypes()  # Python's own table, as a machine's may call .raw an image
_MEDIA = ("image/", "audio/", "video/", "font/")

log = logging.getLogger(__name__)


class Listing:
    """`files` come in an order that does not depend on the file system.

    A search of a folder or a glob finds only the `wanted` split, and nothing in `run_dir` or `held_out`.
    Unless `lenient`, it refuses to pass over most of what it finds, and to read a file both packed and unpacked.
    """

    def __init__(
        self,
        names: Sequence[str],
        run_dir: Path | None = None,
        wanted: str | None = None,
        held_out: Collection[Path] = (),
        *,
        lenient: bool = False,
    ) -> None:
        self.files: list[Path] = []
        self._wanted, self._held_out = wanted, held_out
        self._asked: list[Path] = []  # held-out files that are trained on
        self._left_out: dict[str, list[Path]] = {}
        self._passed_over: list[Path] = []  # by the current search: those that may be its corpus
        self._lenient = lenient
        self._seen: set[Path] = set()
        self._run_dir = run_dir.resolve() if run_dir else None
        for name in names:
            before = self._found()
            self._add(name)
            # A shell's `corpus/*` may bring an earlier output along.
            require(self._found() > before or _is_output(Path(name)), self._nothing_in(name))
        require(self.files, self._nothing_in(", ".join(names)))
        self._check_read_once()
        splits = splits_of({path: Path(path.name) for path in map(Path, names) if path.name})
        if wanted == TRAIN and TRAIN in splits.values():  # as a shell's `data/*` names them
            self._asked += [file for file, split in splits.items() if split in (VALIDATION, TEST)]

    def report(self) -> None:
        for line in self._account():
            log.warning("%s", line)
        if self._asked:
            log.warning("Read for training, though named as a test or validation split: %s.", some_of(self._asked))

    def _check_read_once(self) -> None:
        unpacked = Counter(map(without_compression, self.files))
        doubled = [file for file, count in unpacked.items() if count > 1]
        require(
            self._lenient or not doubled,
            f"Found both packed and unpacked, and so would be read twice: {some_of(doubled)}. "
            "Keep one of each, or choose with a glob.",
        )

    def _check_most_is_read(self, name: str, read: Sequence[Path], held_out: Sequence[Path] = ()) -> None:
        if self._lenient or not read or not (self._passed_over or held_out):
            return
        stems = {_stem(file) for file in read if content_suffix(file) != ".py"}
        weights = {file: _size(file) / _MOST_OF_A_COPY for file in held_out}
        for file in (each for path in self._passed_over for each in _tokens_of(path)):
            if file.suffix not in (".idx", ".meta") and not _is_media(file):
                is_copy = _stem(file) in stems or file.suffix in (".bin", ".tar")
                weights[file] = _size(file) / (_MOST_OF_A_COPY if is_copy else 1)
        if sum(weights.values()) > sum(_size(file) for file in read if not _is_note(file)):
            largest = sorted(weights, key=weights.__getitem__, reverse=True)
            raise UserError(
                f"{name} would be read as {some_of(read)}, without most of what it holds: {some_of(largest)}. "
                f"Name the files that you mean, or use a glob, such as '{largest[0].parent}/{_pattern(largest[0])}'."
            )

    def _found(self) -> int:
        return len(self.files) + len(self._left_out.get(_TWICE, ()))

    def _account(self) -> list[str]:
        return [f"Left out, {reason}: {some_of(paths)}." for reason, paths in self._left_out.items()]

    def _nothing_in(self, name: str) -> str:
        return " ".join([f"{name} holds no file that ends in {', '.join(SUFFIXES)}.", *self._account()])

    def _pass_over(self, path: Path, reason: str) -> None:
        self._passed_over.append(path)
        self._leave_out(path, reason)

    def _pass_over_tokens(self, path: Path) -> None:
        self._pass_over(path, _TOKENISED if isinstance(path, Path) else _TOKENISED_IN_STORE)

    def _leave_out(self, path: Path, reason: str) -> None:
        self._left_out.setdefault(reason, []).append(path)

    def _is_new(self, path: Path) -> bool:
        real = path.resolve()
        if real in self._seen:
            self._leave_out(path, _TWICE)
            return False
        self._seen.add(real)
        return True

    def _add(self, name: str) -> None:
        path = any_path(name, self._run_dir and self._run_dir / ".cache")
        matches = [path] if path.exists() else glob_matches(path)
        if not matches and is_url(name) and any(any_path(f"{path}{end}").exists() for end in (".idx", SHARDS_SUFFIX)):
            raise UserError(f"{name} is {_TOKENISED_IN_STORE}.")
        require(name and matches, f"There is no file or folder {name}.")
        if "**" in name:  # it has been through the folders already
            matches = [match for match in matches if not match.is_dir()] or matches
        # Data may be kept inside run.dir, but then it is named as such.
        run_dir = None if self._run_dir in path.resolve().parents else self._run_dir
        require(
            path.resolve() != run_dir,
            f"{name} is also run.dir, so the run's own files would be read as data. Choose another run.dir.",
        )
        first, self._passed_over = len(self.files), []
        for match in matches:
            if run_dir and match.resolve().is_relative_to(run_dir):
                self._leave_out(match, "the run's own")
            elif match != path and any(map(is_shard_folder, (match.parent, match.parent.parent))):
                self._leave_out(match, "part of prepared shards")
            elif match.is_dir() and not is_shard_folder(match):
                self._add_folder(match)
            elif _is_output(match):
                self._pass_over_tokens(match)
            elif match != path and _is_description(match):
                self._leave_out(match, "about the data")
            elif self._is_new(match):
                self._add_file(match)
        found = self.files[first:]
        self._check_most_is_read(name, found)
        if self._wanted and not path.is_file():
            self.files[first:] = kept = self._of_wanted_split(path, found)
            if self._wanted == TRAIN and not any(map(_is_training_split, kept)):
                self._check_most_is_read(name, kept, sorted(set(found) - set(kept)))

    def _of_wanted_split(self, searched: Path, files: list[Path]) -> list[Path]:
        kept, others = choose_split(searched, files, self._wanted or TRAIN)
        for file, split in others.items():
            self._leave_out(file, f"the {split or TRAIN} split (name it to read it)")
        if self._wanted != TRAIN:
            return kept
        if kept == files and not split_named(searched.name):
            self._asked += [file for file, split in _splits(searched, files).items() if split in (VALIDATION, TEST)]
        free = [file for file in kept if not self._held_out or file.resolve() not in self._held_out] or kept
        for file in sorted(set(kept) - set(free)):
            self._leave_out(file, "validation text")
        return free

    def _add_file(self, file: Path) -> None:
        require(file.exists(), f"{file} is a link to a file that is missing.")
        self.files.append(file)

    def _add_folder(self, folder: Path) -> None:
        found = sorted(self._walk(folder), key=str)
        suffixes = {content_suffix(file) for file in found if not _is_note(file) and not _is_description(file)}
        # Beside other data, a CSV file is mostly an index of it.
        only_csv = suffixes.isdisjoint(set(SUFFIXES) - set(CSV_SUFFIXES)) and not suffixes.isdisjoint(CSV_SUFFIXES)
        is_dataset = only_csv or any(content_suffix(file) in RECORD_SUFFIXES for file in found)
        for file in found:
            suffix = content_suffix(file)
            if _is_output(file):
                self._pass_over_tokens(file)
            elif _is_description(file) or (is_dataset and _is_note(file)):
                self._leave_out(file, "about the data")
            elif file.match("cache-*.arrow"):
                self._leave_out(file, "a cache of the datasets library")
            elif suffix in CSV_SUFFIXES and not only_csv:
                self._pass_over(file, "CSV beside other data (name them, or use a glob, to read them)")
            elif suffix not in SUFFIXES:
                self._pass_over(file, "of no known format (name them, or use a glob, to read them)")
            elif self._is_new(file):
                self._add_file(file)

    def _walk(self, folder: Path) -> Iterator[Path]:
        if not self._is_new(folder):  # links may form a loop
            return
        try:
            paths = sorted(folder.iterdir(), key=str)
        except OSError as error:
            raise UserError(f"Cannot read the folder {folder}: {error.strerror or error}.") from error
        for path in paths:
            if path.name.startswith("."):
                self._leave_out(path, "hidden")
            elif not path.is_dir() or is_shard_folder(path):
                yield path
            elif path.resolve() == self._run_dir:
                self._leave_out(path, "the run's own")
            else:
                yield from self._walk(path)


def _splits(searched: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    fixed = (
        searched.parts if searched.exists() else list(takewhile(lambda part: glob.escape(part) == part, searched.parts))
    )
    return splits_of({file: Path(*file.parts[len(fixed) :]) for file in files})


def choose_split(searched: Path, files: Sequence[Path], wanted: str) -> tuple[list[Path], dict[Path, str | None]]:
    """Those of a folder's or a glob's files that are for training or for validation, and the others' splits.

    Where there is no such file, all are taken: the user has named just those.
    """
    splits = _splits(searched, files)
    choices = [(TRAIN, None)] if wanted == TRAIN else [(VALIDATION,), (TEST,)] if TRAIN in splits.values() else []
    for choice in choices:
        if kept := [file for file in files if splits[file] in choice]:
            return kept, {file: split for file, split in splits.items() if split not in choice}
    return list(files), {}


def _tokens_of(path: Path) -> list[Path]:
    return [file for file in path.iterdir() if file.suffix == ".bin"] if is_shard_folder(path) else [path]


def _is_note(file: Path) -> bool:
    return content_suffix(file) not in RECORD_SUFFIXES and file.name.lower().partition(".")[0] in _DATASET_NOTES


def _is_training_split(file: Path) -> bool:
    return content_suffix(file) in RECORD_SUFFIXES + CSV_SUFFIXES and split_named(file.name) == TRAIN


def _is_media(file: Path) -> bool:
    return (_FILE_TYPES.guess_type(file.name)[0] or "").startswith(_MEDIA)


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0  # a link may lead nowhere


def _pattern(file: Path) -> str:
    """Matches the files of its kind."""
    return f"*{file.suffix}" if file.suffix else f"{file.name[:2]}*"


def _is_description(file: Path) -> bool:
    return file.name.lower() in _DATASET_DESCRIPTIONS


def _is_output(file: Path) -> bool:
    return (file.suffix in OUTPUT_SUFFIXES and not file.is_dir()) or is_shard_folder(file)


def some_of(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
