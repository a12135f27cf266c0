"""What a URL names, listed once, behind those methods of a Path that look and read."""

import glob
import hashlib
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import psutil
from filelock import FileLock

from hdtrain.errors import UserError, require, warn_once
from hdtrain.object_store.failures import StoreError, has_credentials, patiently, store_errors
from hdtrain.object_store.reader import StoreReader, version_of

VERSION = 1


@dataclass(frozen=True)
class Found:
    """All by URL."""

    matches: list[str]  # the file or folder itself, or what a glob matches
    files: dict[str, list[Any]]  # in those: the size and the version

    @cached_property
    def children(self) -> dict[str, set[str]]:
        found = defaultdict[str, set[str]](set)
        for url in self.files:
            while "://" in (parent := url.rpartition("/")[0]) and url not in found[parent]:
                found[parent].add(url)
                url = parent
        return dict(found)


@dataclass(frozen=True)
class StorePath:
    """Only `open` asks the store."""

    url: str
    found: Found = field(compare=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        if name in ("name", "stem", "suffix", "suffixes", "parts", "match", "is_relative_to"):
            return getattr(self._pure, name)
        raise AttributeError(name)

    @cached_property
    def _pure(self) -> PurePosixPath:
        return PurePosixPath(self.url)

    def __str__(self) -> str:
        return self.url

    def __lt__(self, other: Any) -> bool:
        return bool(self.parts < other.parts)

    def __gt__(self, other: Any) -> bool:
        return bool(self.parts > other.parts)

    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(f"{self.url}/{name}", self.found)

    @property
    def parent(self) -> "StorePath":
        return StorePath(self.url.rpartition("/")[0], self.found)

    @property
    def parents(self) -> list["StorePath"]:
        return [self.parent, *self.parent.parents] if "://" in self.parent.url else []

    def with_suffix(self, suffix: str) -> "StorePath":
        return StorePath(self.url.removesuffix(self.suffix) + suffix, self.found)

    def resolve(self) -> "StorePath":
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_dir(self) -> bool:
        return self.url in self.found.children

    def is_file(self) -> bool:
        return self.url in self.found.files and not self.is_dir()  # some tools mark a folder with an empty object

    def iterdir(self) -> Iterator["StorePath"]:
        return (StorePath(url, self.found) for url in self.found.children[self.url])

    def matches(self) -> list["StorePath"]:
        return [StorePath(url, self.found) for url in self.found.matches if self.found.files]

    def stat(self) -> SimpleNamespace:
        size, version = self.found.files[self.url]
        return SimpleNamespace(st_size=size, version=version)

    def open(self, mode: str = "rb") -> io.RawIOBase:
        return StoreReader(self.url, *self.found.files[self.url])


_listings: dict[tuple[str, Path], Found | StoreError] = {}
_records: dict[Path, tuple[Found, float]] = {}  # what this process has read or written there, and the file's time


def forget_listings() -> None:
    """A command asks about its URLs many times, and must get one answer. The next command lists them anew."""
    _listings.clear()


def store_path(url: str, cache: Path | None = None) -> StorePath:
    """A run keeps the listing in its `cache`, and goes by that if the store fails: what it read may be there too."""
    require("://" in url, f"{url} looks like a URL, but has no ://. Write it as s3://BUCKET/PATH, or as ./{url}.")
    require(
        not has_credentials(url),
        f"{url} holds credentials, which logs and checkpoints would show. Give them in the environment.",
    )
    url = re.sub(r"(?<![:/])/+$", "", url.strip())
    if cache is None:
        return StorePath(url, patiently(url, partial(_list, url)))
    record = cache / "listings" / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}.json"
    if (url, cache) not in _listings:
        try:
            _listings[url, cache] = _for_all_ranks(url, record)
        except StoreError as error:
            _listings[url, cache] = error
    if isinstance(found := _listings[url, cache], StoreError):
        raise found
    # A plan makes no run folder, and a finished run's may be read-only.
    if found.files and cache.parent.is_dir() and _records.get(record, [None])[0] is not found:
        with suppress(OSError):
            if _read(record) != found:
                _write(record, found)
            _records[record] = found, record.stat().st_mtime
    return StorePath(url, found)


def _for_all_ranks(url: str, record: Path) -> Found:
    """The first rank to come lists the store. This is before the ranks have met."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        return _list_or_recall(url, record)
    record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record.with_suffix(".lock")):
        since = _records[record][1] if record in _records else psutil.Process().create_time()
        if not (record.exists() and record.stat().st_mtime > since and (found := _read(record))):
            _write(record, found := _list_or_recall(url, record))
        _records[record] = found, record.stat().st_mtime
        return found


def _list_or_recall(url: str, record: Path) -> Found:
    if not ((recorded := _read(record)) and recorded.files):
        return patiently(url, partial(_list, url))
    try:
        with store_errors(url):
            found = _list(url)
        require(found.files, f"{url} holds nothing now.")
        return found
    except UserError as error:
        warn_once(f"{error} Going on with what the run's cache has of it.")
        return recorded


def _list(url: str) -> Found:
    """Not by fsspec's glob, which leaves out a folder that it fails to list."""
    import fsspec

    store, path = fsspec.url_to_fs(url)
    scheme = url.removesuffix(path) if url.endswith(path) else f"{url.partition('://')[0]}://"

    def listed(infos: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
        files = [info for info in infos if info["type"] == "file" and not info["name"].endswith("/")]
        require(all(info["size"] is not None for info in files), f"{url} does not tell its size. Download it.")
        return {scheme + info["name"]: [info["size"], version_of(info)] for info in files}

    def below(folder: str) -> dict[str, list[Any]]:
        return listed(store.find(folder, detail=True, **{} if store.async_impl else {"on_error": "raise"}).values())

    store.invalidate_cache()
    if "*" not in path:
        with _may_be_missing():
            info = store.info(path)
            return Found([url], listed([info]) if info["type"] == "file" else below(path))
    if not glob.has_magic(path):
        return Found([], {})
    root, pattern = re.split(r"[*?[]", path)[0].rpartition("/")[0], re.compile(fsspec.utils.glob_translate(path))
    require(root or not scheme.startswith("s3"), f"{url} has a wildcard in the bucket's name. Name one bucket.")
    files = {}
    with _may_be_missing():
        if "**" in path or path.rpartition("/")[0] != root:
            files = below(root)
        else:
            infos = [info for info in store.ls(root, detail=True) if pattern.match(info["name"])]
            files = listed(infos)
            store.invalidate_cache()
            for info in infos:
                files |= below(info["name"]) if info["type"] == "directory" else {}
    names = {*files, *Found([], files).children}
    return Found(sorted(name for name in names if pattern.match(name.removeprefix(scheme))), files)


@contextmanager
def _may_be_missing() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error.__cause__):
            raise


def _read(record: Path) -> Found | None:
    with suppress(OSError, ValueError, KeyError):
        if (values := json.loads(record.read_bytes()))["version"] == VERSION:
            return Found(values["matches"], values["files"])
    return None


def _write(record: Path, found: Found) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    written = record.with_suffix(f".{os.urandom(4).hex()}.partial")
    written.write_text(json.dumps({"version": VERSION, "matches": found.matches, "files": found.files}))
    written.replace(record)
