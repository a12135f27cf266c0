"""From a folder, a hub name or a URL to a local folder, and what that folder says of its origin."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any

import yaml
from filelock import FileLock

from hdtrain.attempt import patience
from hdtrain.digests import digest
from hdtrain.errors import UserError, require, without_secrets
from hdtrain.files import any_path, is_url, size_in_words, stamp
from hdtrain.object_store.reader import BLOCK_BYTES

TOKENIZER_FILES = ("*.json", "*.model", "merges.txt", "vocab.txt", "*.jinja")
CARD = "README.md"
FILES_AT_ONCE = 8
_NAME = r"[\w .,()+-]+"
_LICENSE_KEYS = {"license": _NAME, "license_name": _NAME, "license_link": r"https://[^\s*]+"}  # no path or secret

log = logging.getLogger(__name__)


@patience.excused()  # other threads or ranks download, with timeouts of their own
def local_folder(name: str, patterns: Sequence[str], run_cache: Path | None = None, *, large: bool = False) -> Path:
    """Downloads the files that match `patterns` if `name` is no folder here. Code and pickles never match.

    Only a run takes a URL. What is not `large` is kept once the run has a folder: a plan makes none.
    """
    if run_cache and is_url(name):
        return _fetched(any_path(name, run_cache), patterns, run_cache / "fetched", large or run_cache.parent.is_dir())
    require("://" not in name, f"{name} is a URL. Give a local folder, or a model of the hub as OWNER/NAME.")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"{name} is a file. Name the folder that holds the model.")
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    require(is_hub_name, f"There is no folder {name}.")

    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # its errors share no base with those of its HTTP client
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(f"There is no folder {name}, and the hub gave no model of that name: {reason}") from error


def folder_at_hand(name: str) -> Path | None:
    """That folder, or that model's in the hub's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    with suppress(ValueError):  # no hub name
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None


def hub_name(folder: Path) -> str | None:
    """Of a folder in the hub's cache. A path such as models/base only looks like a name on the hub."""
    found = re.search(r"/models--([\w.-]+)--([\w.-]+)/snapshots/[0-9a-f]{40}$", str(folder.resolve()))
    return f"{found[1]}/{found[2]}" if found else None


def license_in(folder: Path) -> dict[str, Any]:
    """The keys about it in the metadata of the folder's card, if that has any."""
    from huggingface_hub import RepoCard

    def is_sound(value: object, form: str) -> bool:
        values = value if isinstance(value, list) else [value]
        return all(isinstance(each, str) and re.fullmatch(form, without_secrets(each)) for each in values)

    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        if (text := (folder / CARD).read_text("utf-8-sig", "replace")).lstrip().startswith("---"):
            data = RepoCard(text).data
            return {key: data[key] for key, form in _LICENSE_KEYS.items() if is_sound(data.get(key), form)}
    return {}


def _fetched(source: Path, patterns: Sequence[str], copies: Path, keep: bool) -> Path:
    """A copy is named after the versions of its files, and takes that name when it is whole."""
    require(not source.is_file(), f"{source} is a file. Name the folder that holds the model.")
    require(source.is_dir(), f"There is no folder {source}.")
    files = {name: file for name, file in _files_in(source) if any(fnmatchcase(name, each) for each in patterns)}
    key = digest(sorted(map(stamp, files.values())))
    folder = (copies if keep or (copies / key).is_dir() else Path(_scratch().name)) / key
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                _fetch(source, files, folder)
    return folder


def _files_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    for path in folder.iterdir():
        name = str(path).rpartition("/")[2]
        if name not in ("", ".", ".."):  # a key may have these, and they would lead out of the copy
            yield from _files_in(path, f"{prefix}{name}/") if path.is_dir() else [(prefix + name, path)]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hdtrain-")


def _fetch(source: Path, files: dict[str, Path], folder: Path) -> None:
    partial, ended = folder.with_suffix(".partial"), Event()
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    size, free = sum(file.stat().st_size for file in files.values()), shutil.disk_usage(partial).free
    require(
        size < free,
        f"{source} has {size_in_words(size)}, but {folder.parent} has {size_in_words(free)} free. "
        "Make room, or set data.cache_dir.",
    )
    if any(name.endswith((".safetensors", ".distcp")) for name in files):
        log.info("Fetching %s (%s) into %s", source, size_in_words(size), folder)

    def copy(name: str) -> None:
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        with files[name].open("rb") as file, open(partial / name, "wb") as copied:
            while not ended.is_set() and (block := file.read(BLOCK_BYTES)):
                copied.write(block)
            copied.flush()
            os.fsync(copied.fileno())

    pool = ThreadPoolExecutor(FILES_AT_ONCE)
    try:
        for done in as_completed([pool.submit(copy, name) for name in files]):
            done.result()
        partial.rename(folder)
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
        shutil.rmtree(partial, ignore_errors=True)
