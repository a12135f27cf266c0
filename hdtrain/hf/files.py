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
FP8, TENSOR_FP8, MXFP4, INT4 = QUANTISED = "block-FP8", "FP8", "MXFP4", "INT4"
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
        self._folder, self._tile = folder, quantization.get("weight_block_size")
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
            elif quantization.get("quant_method") == "compressed-tensors" and name.endswith("_packed"):
                self._take_int4(name.removesuffix("_packed"))

    def _take_fp8(self, name: str) -> None:
        shape, scales = self.headers[name].shape, self.headers.get(f"{name}_scale_inv")
        self.headers.pop(name.removesuffix("weight") + "activation_scale", None)  # activations stay in bf16 here
        if not self._tile:
            self._take_scales(f"{name}_scale_inv", scales.shape if scales and math.prod(scales.shape) == 1 else ())
            self.headers[name] = Header(shape, TENSOR_FP8)
            return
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

    def _take_int4(self, name: str) -> None:
        packed = self.headers.pop(f"{name}_packed")
        self._take_scales(f"{name}_shape", (2,))
        rows, columns = self._whole(f"{name}_shape").tolist()
        scales = self.headers.get(f"{name}_scale")
        groups = scales.shape[-1] if scales and scales.shape else 1
        require(
            packed == Header((rows, math.ceil(columns / 8)), "I32") and columns % groups == 0,
            f"{self._folder}: {name}_packed is {packed.dtype} of the shape {packed.shape}, which is not INT4 for "
            f"{rows} × {columns} in {groups} equal groups.",
        )
        self._take_scales(f"{name}_scale", (rows, groups))
        self.headers[name] = Header((rows, columns), INT4)

    def _take_scales(self, name: str, shape: tuple[int, ...]) -> None:
        require(name in self.headers, f"{self._folder} is quantised, but lacks {name}.")
        found = self.headers.pop(name).shape
        require(found == shape, f"{self._folder}: {name} has the shape {found}, but config.json means {shape}.")

    def read(self, name: str, index: Index) -> Tensor:
        """Each slice of `index` has both its ends."""
        readers = {
            FP8: self._from_fp8,
            TENSOR_FP8: self._from_tensor_fp8,
            MXFP4: self._from_mxfp4,
            INT4: self._from_int4,
        }
        return readers.get(self.headers[name].dtype, self._raw)(name, index)

    def _whole(self, name: str) -> Tensor:
        with _open(self._files[name]) as file:
            return file.get_tensor(name)

    def _raw(self, name: str, index: Index) -> Tensor:
        # Opened for each slice, so that pages already read do not stay mapped.
        with _open(self._files[name]) as file:
            return file.get_slice(name)[index]

    def _from_fp8(self, name: str, index: Any) -> Tensor:
        scales = self._raw(f"{name}_scale_inv", (*index[:-2], slice(None))).float()
        sides = zip(index[-2:], self._tile or (), strict=True)
        rows, columns = (torch.arange(side.start, side.stop) // tile for side, tile in sides)
        return self._raw(name, index).float() * scales[rows][:, columns]

    def _from_tensor_fp8(self, name: str, index: Any) -> Tensor:
        return self._raw(name, index).float() * self._whole(f"{name}_scale_inv").item()

    def _from_int4(self, name: str, index: Any) -> Tensor:
        """Eight values in a word, with the first in the lowest bits, and each 8 above what it means."""
        rows, columns = index
        packed, scales = (self._raw(f"{name}_{part}", (rows,)) for part in ("packed", "scale"))
        values = (packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(1) - 8
        by_group = values[:, : self.headers[name].shape[1]].unflatten(1, (scales.shape[1], -1))
        return (by_group * scales.float()[..., None]).flatten(1)[:, columns]

    def _from_mxfp4(self, name: str, index: Any) -> Tensor:
        """Stored as [experts, outputs, blocks of inputs, 16], two values in a byte with the first in the low half."""
        expert, inputs, outputs = index
        packed, exponents = (self._raw(f"{name}_{part}", (expert, outputs)) for part in ("blocks", "scales"))
        magnitudes = torch.tensor(_FP4_MAGNITUDES)
        values = torch.cat([magnitudes, -magnitudes])[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]
        return torch.ldexp(values, exponents[..., None].int() - 127).flatten(1)[:, inputs].T
