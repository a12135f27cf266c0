"""Reading the checkpoints of earlier releases."""

import pickle
from pathlib import Path
from typing import Any

from hdtrain.checkpoint.index import Chunk
from hdtrain.config.convert import from_dict
from hdtrain.config.durability import KEEP
from hdtrain.config.schema import Config
from hdtrain.errors import UserError
from hdtrain.spec.freezing import frozen_counters

_CLASSES = {
    "builtins": {"dict"},
    "torch": {"Size", "float32", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "pathlib": {"PosixPath"},
}


def stored_config(values: dict[str, Any]) -> Config:
    """Keys that it lacks take their defaults. But before format 3, each stage had its schedule, and LoRA no head."""
    if "keep_hours" not in (policy := values.get("checkpoint", {})) and policy.get("keep") == KEEP:
        values = values | {"checkpoint": policy | {"keep": None}}  # that was the default
    optim, lora = {"schedule_over": "stage"} | values["optim"], values.get("lora", {})
    return from_dict(Config, values | {"optim": optim, "lora": {"train_head": not lora.get("rank")} | lora})


def stored_progress(values: dict[str, Any], config: Config) -> dict[str, Any]:
    values = {"reference" if name == "frozen_model" else name: value for name, value in values.items()}
    if values.get("missed_steps") is None:  # format 1 kept none, but its last stage's follow from the settings
        thaw = values["step"] if config.optim.frozen_steps is None else config.optim.frozen_steps
        frozen = frozen_counters(config.optim.frozen, config.model, config.stage.streams)
        values["missed_steps"] = dict.fromkeys(frozen, min(thaw, values["step"], values["optimizer_steps"]))
    return values


class _Unpickler(pickle.Unpickler):
    """torch reads a checkpoint's index with plain pickle, which runs whatever the file says."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "pathlib._local":  # where Python 3.13, and no other, defines its paths
            module = "pathlib"
        if name not in _CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class MegatronIndex:
    """The only index in the checkpoints of release cc1f096."""

    def __init__(self, folder: Path) -> None:
        try:
            with open(folder / ".metadata", "rb") as file:
                index = _Unpickler(file).load()
        except (pickle.UnpicklingError, EOFError, OSError) as error:
            raise UserError(f"Cannot read {folder / '.metadata'}: {error}.") from error
        self._tensors = index.state_dict_metadata
        self._places = {(chunk.fqn, chunk.offset): place for chunk, place in index.storage_data.items()}

    def chunks(self, key: str) -> list[Chunk]:
        if (tensor := self._tensors.get(key)) is None:
            return []
        dtype, found = str(tensor.properties.dtype).removeprefix("torch."), []
        for chunk in tensor.chunks:
            where = self._places[key, chunk.offsets]
            place = where.relative_path, where.offset, where.length
            found.append(Chunk(key, dtype, tensor.size, chunk.offsets, chunk.sizes, *place))
        return found
