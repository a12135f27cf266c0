"""The mirror's files, which lie as in a run folder."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from hdtrain.checkpoint.manifest import BEGUN, MANIFEST, DamagedCheckpoint, Manifest
from hdtrain.errors import require
from hdtrain.files import size_in_words, sync, url_below
from hdtrain.object_store.failures import store_errors

FOR_PEOPLE = "config.yaml"  # has no checksum
_PARTIAL = ".partial"
_S3_PARTS = {"chunksize": 2**24, "max_concurrency": 4}  # s3fs would hold 500 MB of each file


@dataclass(frozen=True)
class Saved:
    """A checkpoint, in the run's folder or in the mirror."""

    name: str  # such as hd4/step_0000500
    text: bytes  # of its manifest
    manifest: Manifest

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @property
    def position(self) -> tuple[int, int, int]:
        """In the chain."""
        return self.manifest.progress.total_tokens, self.manifest.config.stage.streams, self.step

    @property
    def sizes(self) -> dict[str, int]:
        return {file: int(checksum.partition(":")[2]) for file, checksum in self.manifest.files.items()}

    @property
    def size_in_words(self) -> str:
        return size_in_words(sum(self.sizes.values()))


@dataclass(frozen=True)
class Copy(Saved):
    is_published: bool  # whether its manifest, which comes last, is there
    missing: list[str]  # the files that are absent, or of another size

    @property
    def is_whole(self) -> bool:
        return self.is_published and not self.missing


@lru_cache(512)  # each pass meets the same ones
def parsed(name: str, text: bytes) -> Saved:
    return Saved(name, text, Manifest.parse(text, Path(name)))


class MirrorStore:
    """Names are relative to the mirror. Every method may raise a StoreError."""

    def __init__(self, url: str) -> None:
        self.url = url
        with store_errors(url):
            self._fs, root = url_to_fs(url)
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # an object store has none, and would make a bucket for one
        self._is_s3 = "s3" in self._fs.protocol

    def copies(self) -> list[Copy]:
        """Whole or not, the furthest last."""
        self._fs.invalidate_cache()
        folders = (
            f"{stage}/{name}"
            for stage, entry in self._list("").items()
            if entry["type"] == "directory"
            for name in self._list(stage)
            if re.fullmatch(r"step_\d+", name)
        )
        return sorted(filter(None, map(self._copy, folders)), key=lambda copy: copy.position)

    def read(self, name: str) -> bytes | None:
        with store_errors(self.url), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def download(self, name: str, target: Path) -> None:
        with store_errors(url_below(self.url, name)):
            self._fs.get_file(self._path(name), str(target), **(_S3_PARTS if self._is_s3 else {}))

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda path: self._fs.pipe_file(path, content))

    def upload(self, source: Path, name: str) -> None:
        self._put(name, lambda path: self._fs.put_file(str(source), path, **(_S3_PARTS if self._is_s3 else {})))

    def duplicate(self, source: str, name: str) -> None:
        """Within the store, so nothing is sent."""
        copy = os.link if isinstance(self._fs, LocalFileSystem) else self._fs.cp_file
        self._put(name, lambda path: copy(self._path(source), path))

    def delete(self, names: Iterable[str]) -> None:
        with store_errors(self.url):
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(self._path(name))

    def withdraw(self, copy: Copy, damaged: Iterable[str] = ()) -> None:
        """It counts no more, and is left as an unfinished one."""
        self.delete(f"{copy.name}/{file}" for file in (MANIFEST, *damaged))

    def remove(self, copy: Copy) -> None:
        """In an order that a kill may cut short. Files that are not ours stay."""
        self.withdraw(copy)
        self.drop_uploads(copy)
        self.delete(f"{copy.name}/{file}" for file in (*copy.manifest.files, FOR_PEOPLE, BEGUN))
        if self._has_folders:
            for folder in sorted({each for file in copy.manifest.files for each in Path(file).parents}, reverse=True):
                with suppress(OSError):
                    self._fs.rmdir(self._path(str(copy.name / folder)))

    def drop_uploads(self, copy: Copy) -> None:
        """Those that a kill cut short. S3 would keep their parts for ever, and list none."""
        names = [f"{copy.name}/{file}" for file in copy.missing]
        if self._has_folders:
            self.delete(name + _PARTIAL for name in names)
        for name in names if self._is_s3 else ():
            bucket, key, _ = self._fs.split_path(self._path(name))
            with store_errors(self.url), suppress(PermissionError, FileNotFoundError):
                for upload in self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                    if upload["Key"] == key:
                        self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _list(self, name: str) -> dict[str, dict[str, Any]]:
        with store_errors(self.url), suppress(FileNotFoundError):
            entries = self._fs.ls(self._path(name), detail=True)
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}
        return {}

    def _put(self, name: str, write: Callable[[str], object]) -> None:
        """The file is seen whole or not at all."""
        path = self._path(name)
        with store_errors(self.url):
            if not self._has_folders:
                write(path)
                return
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.delete([name + _PARTIAL])  # it may be a link, which must not be written through
            write(path + _PARTIAL)
            if isinstance(self._fs, LocalFileSystem):
                sync(Path(path + _PARTIAL))
            self._fs.mv(path + _PARTIAL, path)

    def _copy(self, name: str) -> Copy | None:
        with store_errors(self.url):
            found = self._fs.find(self._path(name), detail=True)
        sizes = {path.rpartition(f"{name}/")[2]: entry["size"] for path, entry in found.items()}
        require(
            BEGUN in sizes or MANIFEST not in sizes,
            f"checkpoint.mirror is {self.url}, but its {name} is a checkpoint that no mirror wrote. Choose an empty "
            "place.",
        )
        for file in filter(sizes.__contains__, (MANIFEST, BEGUN)):
            with suppress(DamagedCheckpoint):
                saved = parsed(name, self.read(f"{name}/{file}") or b"")
                missing = [each for each, size in saved.sizes.items() if sizes.get(each) != size]
                is_published = MANIFEST in sizes
                missing += [MANIFEST] * (is_published and file != MANIFEST)
                return Copy(name, saved.text, saved.manifest, is_published, missing)
        return None
