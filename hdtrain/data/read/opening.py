"""From a file, on a disk or in a store, to its unpacked bytes and its lines."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from xopen import xopen

from hdtrain.data.read.bad_records import INVALID_BYTES, RECORD_CHARACTERS, TOO_LARGE, BrokenFile, Unreadable
from hdtrain.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
PIECE_CHARACTERS = 2**16
START_BYTES = 2**16  # at most, of what tells a file's kind
NOT_TEXT = re.compile("[\ud800-\udfff]")
_ARCHIVE_HEADER_BYTES = 10
_TRUNCATED = "the archive is truncated. Get the file again."

# Invalid bytes decode to half a surrogate pair, so that the record that holds them can be named.
codecs.register_error("hdtrain.mark", lambda error: ("\udcff", error.end))

Pieces = Iterator[tuple[int, str]]
Lines = Iterator[tuple[int, str | Unreadable]]


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def content_suffix(path: Path) -> str:
    """.jsonl for a.jsonl, and for A.JSONL.gz."""
    return without_compression(path).suffix.lower()


def has_invalid_bytes(text: str) -> bool:
    return "\0" in text or (not text.isascii() and bool(NOT_TEXT.search(text)))


class _Counted(io.RawIOBase):
    """It has no name, so xopen goes by the content: a browser may unpack a.jsonl.gz and keep its name."""

    def __init__(self, path: Path, file: Any, on_read: Callable[[int], object]) -> None:
        self._path, self._file, self._on_read = path, file, on_read
        self.failure: UserError | None = None
        vars(self).update(readable=file.readable, seekable=file.seekable, seek=file.seek)

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._file.readinto(buffer)
        except (OSError, UserError) as error:
            self.failure = _cannot_read(self._path, error) if isinstance(error, OSError) else error
            raise
        self._on_read(count)
        return count


class Content:
    """The unpacked content of a file, read once from start to end, so that it may be a pipe."""

    def __init__(self, path: Path, raw: _Counted) -> None:
        source = io.BufferedReader(raw, START_BYTES)
        self.path, self._raw, self._source = path, raw, source
        self.line = 1  # the one being read
        with self.reading():
            if path.suffix.lower() in COMPRESSED_SUFFIXES and len(source.peek()) < _ARCHIVE_HEADER_BYTES:
                raise EOFError
            # What pzstd writes does not begin with zstd's mark.
            is_zstd = path.suffix.lower() in (".zst", ".zstd")
            self.stream = cast(io.BufferedReader, xopen(source, "rb", threads=0, format="zst" if is_zstd else None))
            self.start: bytes = self.stream.peek(START_BYTES)[:START_BYTES]
        self.packed = self.stream is not source
        self._encoding = json.detect_encoding(self.start)
        self.first_text = self.start.decode(self._encoding, errors="replace")

    def check_source(self) -> None:
        """A failure of the disk or the store is no fault of the content, whatever a decoder has made of it."""
        if self._raw.failure:
            raise self._raw.failure

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Only an early end can be skipped: a checksum fails long after the bytes that broke it."""
        try:
            yield
        except Exception as error:  # each codec has errors of its own
            self.check_source()
            if isinstance(error, EOFError):
                raise BrokenFile(self.line, _TRUNCATED) from error
            cause = f"the file is damaged, or cannot be read on ({error})"
            raise UserError(f"{self.path}, line {self.line}: {cause}. Get the file again.") from error

    def pieces(self) -> Pieces:
        """Numbered lines, long ones in several pieces. CRLF and CR become \\n; U+2028 does not end a line."""
        with self.reading(), io.TextIOWrapper(self.stream, self._encoding, errors="hdtrain.mark") as text:
            while piece := text.readline(PIECE_CHARACTERS):
                yield self.line, piece
                self.line += piece[-1] == "\n"
            if self.packed and self._source.read(1):  # bz2 and lzma take a damaged later stream for the end
                raise OSError("more follows its last sound stream")


@contextmanager
def opened(path: Path, on_read: Callable[[int], object]) -> Iterator[Content]:
    """`on_read` is told of the bytes that come from the disk or the store."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise _cannot_read(path, error) from error
    with file:
        yield Content(path, _Counted(path, file, on_read))


def _cannot_read(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {path}: {error.strerror or error}.")


def whole_lines(pieces: Pieces) -> Lines:
    parts: list[str] = []
    number = size = 0
    try:
        for number, piece in pieces:
            size += len(piece)
            if size <= RECORD_CHARACTERS:
                parts.append(piece)
            elif parts:
                parts = []
                yield number, Unreadable(TOO_LARGE)  # at once: the line may never end
            if piece[-1] == "\n":
                if parts:
                    yield number, _joined(parts)
                parts, size = [], 0
        if parts:
            yield number, _joined(parts)
    except BrokenFile as broken:
        yield broken.line, Unreadable(broken.reason, ends_file=True)


def _joined(parts: list[str]) -> str | Unreadable:
    line = "".join(parts)
    return Unreadable(INVALID_BYTES) if has_invalid_bytes(line) else line
