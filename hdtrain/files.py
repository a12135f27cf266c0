"""Paths and URLs, and writing a small file so that a failure leaves the earlier one."""

import glob
import os
import re
from pathlib import Path
from typing import Any, cast

from hdtrain.errors import UserError
from hdtrain.object_store.path import store_path


def is_url(path: str | os.PathLike[str]) -> bool:
    """Also as pathlib leaves one, with a single slash."""
    return bool(re.match(r"\s*([A-Za-z]\w*::)*([\w.-]+@)?[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)))


def require_local(name: str, value: object) -> None:
    """Refuses a URL anywhere in the value of the key or argument `name`."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            require_local(name, item)
    elif isinstance(value, str | os.PathLike) and is_url(value):
        raise UserError(f"{name} is a URL ({value}), but must be a local path. Copy the files, or mount the store.")


def url_below(url: str, name: str) -> str:
    """Of a URL or a path. A query stays last."""
    place, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return f"{place.rstrip('/')}/{name}{mark}{query}"


def any_path(name: str, cache: Path | None = None) -> Path:
    """For a URL, a StorePath, which has the methods of a Path that look and read. `cache` is the run's."""
    return cast(Path, store_path(name, cache)) if is_url(name) else Path(name).expanduser()


def glob_matches(pattern: Any) -> list[Path]:
    """Of a path from `any_path`. As in a shell, a wildcard matches no hidden name."""
    if isinstance(pattern, Path):
        return sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    matches = pattern.matches()
    return sorted(match for match in matches if all(part in pattern.parts for part in match.parts if part[0] == "."))


def stamp(file: Any) -> list[Any]:
    """Its name, its size, and what changes with its content. A store's file costs no request.

    On a disk that includes the time of the last change of any kind, as `cp -p` and `rsync` set the other one.
    """
    status = file.stat()
    version = [status.st_mtime_ns, status.st_ctime_ns] if isinstance(file, Path) else [status.version]
    return [str(file.resolve()), status.st_size, *version]


def size_in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def write_whole(path: Path, text: str | bytes, *, private: bool = False) -> None:
    """A private file is never readable by anyone but its owner."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content, private)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, content: bytes, private: bool) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        if private:
            partial.unlink(missing_ok=True)  # one that was left behind would keep its mode
            partial.touch(0o600)
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
