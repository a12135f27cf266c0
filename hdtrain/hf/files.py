"""Slices of the tensors in a folder of safetensors. Quantised ones come out as floats."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hdtrain.errors import UserError, require
from hdtrain.hf.config import read_json
from hdtrain.hf.names import Index

FLOATS = ("F16", "BF16", "F32", "F64")
FP8, MXFP4 = "block-FP8", "MXFP4"
MXFP4_BLOCK = 32  # values that share an exponent, in 16 bytes
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the fourth bit is the sign


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str  # safetensors' name, or a quantisation's


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    require(
        index.is_file(),
        f"{folder} has no model.safetensors. Pickled weights (.bin) are not read; save the model as safetensors.",
    )
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]


class TensorFiles:
    """`headers` lists the tensors as they would be without quantisation."""

    def __init__(self, folder: Path, quantization: dict[str, Any], paths: list[Path] | None = None) -> None:
        self._folder, self._tile = folder, quantization.get("weight_block_size", ())
        self._files: dict[str, Path] = {}
        self.headers: dict[str, Header] = {}
        for path in paths or weight_files(folder):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    part = file.get_slice(name)
                    self._files[name], self.headers[name] = path, Header(tuple(part.get_shape()), part.get_dtype())
        for name, header in list(self.headers.items()):
            if quantization.get("quant_method") == "fp8" and header.dtype == "F8_E4M3":
                self._take_fp8(name)
            elif quantization.get("quant_method") == "mxfp4" and name.endswith("_blocks"):
                self._take_mxfp4(name.removesuffix("_blocks"))

    def _take_fp8(self, name: str) -> None:
        shape = self.headers[name].shape
        tiles = (math.ceil(size / side) for size, side in zip(shape[-2:], self._tile, strict=True))
        self._take_scales(f"{name}_scale_inv", (*shape[:-2], *tiles))
        self.headers[name] = Header(shape, FP8)

    def _take_mxfp4(self, name: str) -> None:
        packed = self.headers.pop(f"{name}_blocks")
        require(
            packed.dtype == "U8" and packed.shape[3:] == (MXFP4_BLOCK // 2,),
            f"{self._folder}: {name}_blocks is {packed.dtype} of the shape {packed.shape}, which is not MXFP4.",
        )
        experts, outputs, blocks, _ = packed.shape
        self._take_scales(f"{name}_scales", (experts, outputs, blocks))
        self.headers[name] = Header((experts, blocks * MXFP4_BLOCK, outputs), MXFP4)

    def _take_scales(self, name: str, shape: tuple[int, ...]) -> None:
        require(name in self.headers, f"{self._folder} is quantised, but lacks {name}.")
        found = self.headers.pop(name).shape
        require(found == shape, f"{self._folder}: {name} has the shape {found}, but config.json means {shape}.")

    def read(self, name: str, index: Index) -> Tensor:
        """Each slice of `index` has both its ends."""
        return {FP8: self._from_fp8, MXFP4: self._from_mxfp4}.get(self.headers[name].dtype, self._raw)(name, index)

    def _raw(self, name: str, index: Index) -> Tensor:
        # Opened for each slice, so that pages already read do not stay mapped.
        with _open(self._files[name]) as file:
            return file.get_slice(name)[index]

    def _from_fp8(self, name: str, index: Any) -> Tensor:
        scales = self._raw(f"{name}_scale_inv", (*index[:-2], slice(None))).float()
        sides = zip(index[-2:], self._tile, strict=True)
        rows, columns = (torch.arange(side.start, side.stop) // tile for side, tile in sides)
        return self._raw(name, index).float() * scales[rows][:, columns]

    def _from_mxfp4(self, name: str, index: Any) -> Tensor:
        """Stored as [experts, outputs, blocks of inputs, 16], two values in a byte with the first in the low half."""
        expert, inputs, outputs = index
        packed, exponents = (self._raw(f"{name}_{part}", (expert, outputs)) for part in ("blocks", "scales"))
        magnitudes = torch.tensor(_FP4_MAGNITUDES)
        values = torch.cat([magnitudes, -magnitudes])[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]
        return torch.ldexp(values, exponents[..., None].int() - 127).flatten(1)[:, inputs].T
