"""A LoRA adapter that PEFT saved, merged into its base's tensors as they are read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from hdtrain.errors import require
from hdtrain.hf.config import read_json
from hdtrain.hf.files import TensorFiles
from hdtrain.hf.names import Index

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REMEDY = "Merge it with PEFT's merge_and_unload(), and name what that saves."
_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# Any other setting that is on changes what the tensors mean.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "init_lora_weights", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping"),
    *("megatron_core", "qalora_group_size"),  # these have a value even where they have no effect
}


def adapter_settings(folder: Path) -> dict[str, Any]:
    values = read_json(path := folder / ADAPTER_CONFIG)
    others = [f"{key}={value}" for key, value in values.items() if value and key not in _UNDERSTOOD]
    if values.get("init_lora_weights", True) not in (True, False, "gaussian"):  # those change the base too
        others.append(f"init_lora_weights={values['init_lora_weights']}")
    require(
        values.get("peft_type") == "LORA", f"{path}: only LoRA is read, and this is {values.get('peft_type')}. {REMEDY}"
    )
    require(not others, f"{path}: only plain LoRA is read, and this has {', '.join(others)}. {REMEDY}")
    for key in ("r", "lora_alpha", "base_model_name_or_path"):
        require(values.get(key), f"{path} has no {key}.")
    return values


class Adapter:
    def __init__(self, folder: Path) -> None:
        settings, self.path = adapter_settings(folder), folder / ADAPTER_WEIGHTS
        self._rank = settings["r"]
        self._scale = settings["lora_alpha"] / self._rank ** (0.5 if settings.get("use_rslora") else 1)
        self._files = TensorFiles(folder, {}, [self.path])
        self._adapted: dict[str, str] = {}  # the base's name of a weight → the start of the names of its A and B
        self._replaced: dict[str, str] = {}  # of a tensor that trained in full → its name here
        for name in self._files.headers:
            own = name.removeprefix(_PREFIX).replace(".base_layer.", ".")
            if name.endswith((_A, _B)):
                self._adapted[own[: -len(_A)] + ".weight"] = name[: -len(_A)]
            elif own != "score.weight":  # of a classifier
                self._replaced[own] = name

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """`shapes` are those of the base's tensors."""
        expected = {name: shapes.get(own) for own, name in self._replaced.items()}
        for own, start in self._adapted.items():
            outputs, inputs = shapes[own] if len(shapes.get(own, ())) == 2 else (0, 0)
            expected |= {start + _A: (self._rank, inputs), start + _B: (outputs, self._rank)}
        for name, shape in expected.items():
            header = self._files.headers.get(name)
            require(header and header.shape == shape, f"{self.path}: {name} does not fit the base's tensors. {REMEDY}")

    def read(self, name: str, index: Index, of_base: Callable[[Index], Tensor]) -> Tensor:
        values = self._files.read(self._replaced[name], index) if name in self._replaced else of_base(index)
        if (start := self._adapted.get(name)) is None:
            return values
        (rows, columns), ranks = index, slice(0, self._rank)
        b, a = self._files.read(start + _B, (rows, ranks)), self._files.read(start + _A, (ranks, columns))
        return values.double().addmm(b.double(), a.double(), alpha=self._scale).float()
