"""Blocks of tensors out of a folder of safetensors. Nothing is read until it is asked for."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.errors import UserError, require
from hdtrain.hf.config import read_json
from hdtrain.hf.names import fused_place, hf_name
from hdtrain.method.tensors import tensor_shapes
from hdtrain.model.placement import Box

_FLOATS = ("F16", "BF16", "F32", "F64")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    require(
        index.is_file(),
        f"{folder} has no model.safetensors. Pickled weights (.bin) are not read; save the model as safetensors.",
    )
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class SafetensorsWeights:
    """Checks at once that the files hold every tensor of the model, in its shape, and nothing else."""

    def __init__(self, folder: Path, model: ModelConfig, streams: int) -> None:
        self._files: dict[str, Path] = {}
        stored = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if not name.endswith("rotary_emb.inv_freq"):
                        header = file.get_slice(name)
                        self._files[name], stored[name] = path, (tuple(header.get_shape()), header.get_dtype())

        shapes = tensor_shapes(model, streams)
        # Saved with save_original_format=False, a layer's experts are two tensors, and no family has names of its own.
        fused = any(name.endswith(".experts.gate_up_proj") for name in stored)
        self._names = {key: hf_name(key, None if fused else model.family) for key in shapes}
        self._within: dict[str, tuple[int, int]] = {}  # the expert, and its first row
        for key, shape in shapes.items() if fused else ():
            if place := fused_place(key):
                self._names[key], expert, half = place
                self._within[key] = expert, half * shape[0]
                shapes[key] = (model.moe.experts, shape[0] * (1 if key.endswith("down") else 2), shape[1])
        head, table = hf_name("head", model.family), self._names["embedding.0"]
        if model.tied_head and head in stored:
            if table not in stored:
                self._names["embedding.0"] = head
            else:
                require(
                    stored.pop(head)[0] == stored[table][0] and self._equal(head, table, stored[table][0][0]),
                    f"{folder} ties its head, but {head} differs from {table}. Set tie_word_embeddings to false.",
                )
        missing, unused = set(self._names.values()) - set(stored), set(stored) - set(self._names.values())
        problems = [f"{what} {_some(names)}" for what, names in (("lacks", missing), ("has unknown", unused)) if names]
        require(not problems, f"{folder} does not match its config.json: it {', and '.join(problems)}.")
        for key, name in self._names.items():
            shape, dtype = stored[name]
            require(
                shape == shapes[key], f"{folder}: {name} has the shape {shape}, but config.json means {shapes[key]}."
            )
            require(dtype in _FLOATS, f"{folder}: {name} is stored as {dtype}. Quantised weights are not supported.")
        self.precision = "bf16" if stored[self._names["embedding.0"]][1] == "BF16" else "fp32"

    def _equal(self, first: str, second: str, rows: int, step: int = 8192) -> bool:
        boxes = ((slice(start, min(start + step, rows)),) for start in range(0, rows, step))
        return all(torch.equal(self._read(first, box).float(), self._read(second, box).float()) for box in boxes)

    def _read(self, name: str, box: tuple[int | slice, ...]) -> Tensor:
        # Opened for each block, so that pages already read do not stay mapped.
        with _open(self._files[name]) as file:
            return file.get_slice(name)[box]

    def read(self, key: str, box: Box) -> Tensor:
        if key not in self._within:
            return self._read(self._names[key], box)
        (expert, first), (rows, columns) = self._within[key], box
        return self._read(self._names[key], (expert, slice(first + rows.start, first + rows.stop), columns))
