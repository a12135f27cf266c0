"""Classes that a key names: ours by a word, and a user's as FILE.py:CLASS or MODULE:CLASS."""

import importlib.util
import pkgutil
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hdtrain.errors import UserError, require


def named_class(key: str, name: str, base: type, builtin: Mapping[str, type] | None = None) -> Any:
    """`key` is the config key whose value is `name`. Only a command's own keys get here, never a checkpoint's."""
    if builtin and name in builtin:
        return builtin[name]
    place, _, class_name = name.rpartition(":")
    ours = "".join(f"{word}, " for word in builtin or ())
    require(place and class_name, f"{key} is {name!r}. Give {ours}FILE.py:CLASS or MODULE:CLASS.")
    try:
        found = pkgutil.resolve_name(f"{_imported_file(key, place) if place.endswith('.py') else place}:{class_name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key} is {name}, which cannot be loaded: {error}.") from error
    is_subclass = isinstance(found, type) and issubclass(found, base)
    require(is_subclass, f"{key} is {name}, which is no subclass of hdtrain.{base.__name__}.")
    return found


def _imported_file(key: str, file: str) -> str:
    """The name of its module, which is one that no import of the program can mean."""
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"{key} names {file}, but there is no such file.")
    name = f"hdtrain_extension_{zlib.crc32(bytes(path) + path.read_bytes()):08x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return name


def name_of(instance: object) -> str:
    """For the key that an object of the Python API stands in for."""
    return f"{type(instance).__module__}:{type(instance).__qualname__}"


def is_same_class(first: str | None, second: str | None) -> bool:
    """By their last names, as one class may be given as an object, by a file or by a module."""

    def last_name(name: str | None) -> str:
        return str(name).replace(":", ".").rpartition(".")[2].replace("_", "").lower()

    return last_name(first) == last_name(second)
