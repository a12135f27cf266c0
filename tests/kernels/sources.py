"""The real sources of the GPU libraries, which pip fetches once into pytest's cache. Nothing is built or installed."""

import ast
import inspect
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest

FLASH_ATTN = "flash-attn==2.8.3"
TRANSFORMER_ENGINES = ("transformer-engine==2.9.0", "transformer-engine==2.21.0")  # the oldest supported, and a new one
CACHE = Path(__file__).resolve().parents[2] / ".pytest_cache" / "d" / "sources"


def fetched(requirement):
    """The folder with its Python files. Without a registry the test is skipped, but in CI it fails."""
    folder = CACHE / requirement.replace("==", "-")
    if folder.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "--retries=2"]
        environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
        done = subprocess.run([*pip, "--dest", scratch, requirement], env=environment, capture_output=True, text=True)
        if done.returncode:
            give_up = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
            give_up(f"pip could not fetch {requirement}: {done.stderr.strip()[-300:]}")
        (archive,) = Path(scratch).iterdir()
        _unpack(archive, Path(scratch) / "source").rename(folder)
    return folder


def _unpack(archive, folder):
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            wheel.extractall(folder)
        return folder
    with tarfile.open(archive) as sdist:
        wanted = [member for member in sdist if member.name.endswith(".py") and "/csrc/" not in member.name]
        sdist.extractall(folder, wanted, filter="data")
    (top,) = folder.iterdir()
    return top


@cache
def signature_in(file, name):
    """That of the function or `Class.method` in `file`, read without importing it. All defaults become None."""
    node = ast.parse(file.read_text())
    for part in name.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == part][-1]
    positional, parameter = node.args.posonlyargs + node.args.args, inspect.Parameter
    required = len(positional) - len(node.args.defaults)
    parameters = [
        parameter(argument.arg, parameter.POSITIONAL_OR_KEYWORD, default=parameter.empty if at < required else None)
        for at, argument in enumerate(positional)
    ]
    parameters += [parameter(argument.arg, parameter.KEYWORD_ONLY, default=None) for argument in node.args.kwonlyargs]
    if node.args.kwarg:
        parameters.append(parameter(node.args.kwarg.arg, parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)
