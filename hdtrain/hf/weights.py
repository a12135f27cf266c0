"""Our tensors out of a Hugging Face folder. Nothing is read until it is asked for."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.distributed.placement import SliceIndex
from hdtrain.errors import require
from hdtrain.families import families
from hdtrain.families.family import STACKED_EXPERTS
from hdtrain.hf.adapter import Adapter
from hdtrain.hf.config import quantization_of, read_json, text_config
from hdtrain.hf.export_config import MODEL_TYPE, naming_family, tensors_in_memory
from hdtrain.hf.files import FLOATS, QUANTISED, TensorFiles, weight_files
from hdtrain.hf.names import HEAD, TABLE, HFTensor, hf_tensors, row_blocks, unwrapped
from hdtrain.spec.tensors import EVERY_TENSOR, is_trained, pattern_of

log = logging.getLogger(__name__)

_VISION = re.compile(r"(model\.)?(visual|vision_(tower|embedder)|multi_modal_projector|mm_projector|embed_vision)\.")
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class SafetensorsWeights:
    """Checks at once that the files hold every tensor of the model, in its shape, and nothing that is not known."""

    def __init__(self, folder: Path, model: ModelConfig, streams: int, adapter: Adapter | None = None) -> None:
        self._folder, self._config, self._adapter = folder, read_json(folder / "config.json"), adapter
        self._files = TensorFiles(folder, quantization_of(self._config))
        left_out = {name: reason for name in self._files.headers if (reason := self._why_left_out(name, model))}
        kept = [name for name in self._files.headers if name not in left_out and not name.endswith("emb.inv_freq")]
        self._stored = {unwrapped(name): name for name in kept}  # → as in the files
        if model.tied_head and HEAD in self._stored:
            self._untie()
        tensors = self._expected(model, streams)
        self._check(tensors)
        if adapter:
            tensors = self._expected(adapter.model, streams)
            self._stored.setdefault(HEAD, self._stored[TABLE])  # it may untie them
            adapter.check({name: tensor.shape for name, tensor in tensors.items()})
        self._places = {
            key: (name, tensor, member, part)
            for name, tensor in tensors.items()
            for member, keys in enumerate(tensor.keys)
            for part, key in enumerate(keys)
        }
        dtypes = Counter(self._files.headers[name].dtype for name in {*self._stored.values()})
        self.precision = "bf16" if self._files.headers[self._stored[TABLE]].dtype == "BF16" else "fp32"
        self.float32, self.left_out = self._float32_patterns(), sorted(set(left_out.values()))
        notes = [f"left out {what} ({count} tensors)" for what, count in Counter(left_out.values()).items()]
        notes += [f"converted {dtypes[form]} tensors from {form}" for form in QUANTISED if dtypes[form]]
        if notes:
            log.info("%s: %s.", folder, "; ".join(notes))

    @property
    def paths(self) -> list[Path]:
        return weight_files(self._folder) + ([self._adapter.path] if self._adapter else [])

    def _float32_patterns(self) -> frozenset[str]:
        headers = {key: self._files.headers[self._stored[name]] for key, (name, *_) in self._places.items()}
        dtypes = {key: header.dtype for key, header in headers.items() if is_trained(key)}
        if set(dtypes.values()) == {"F32"}:
            return frozenset([EVERY_TENSOR])
        return frozenset(pattern_of(key) for key, dtype in dtypes.items() if dtype == "F32")

    def _why_left_out(self, name: str, model: ModelConfig) -> str | None:
        if "text_config" in self._config and _VISION.match(name):
            return "the vision model"
        if "text_config" in self._config and _AUDIO.match(name):
            return "the audio model"
        if name == "score.weight":
            return "the classifier's head"
        text = text_config(self._config)
        further = text.get("num_nextn_predict_layers") or text.get("num_mtp_layers") or 0
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if name.startswith("mtp.") or (layer and model.layers <= int(layer[1]) < model.layers + further):
            return "the multi-token-prediction head"
        return None

    def _untie(self) -> None:
        head = self._stored.pop(HEAD)
        table = self._stored.setdefault(TABLE, head)
        read, shape = self._files.read, self._files.headers[table].shape
        indices = row_blocks(shape[0], shape[-1])
        require(
            self._files.headers[head].shape == shape
            and all(torch.equal(read(head, index).float(), read(table, index).float()) for index in indices),
            f"{self._folder} ties its head, but {HEAD} differs from {TABLE}. Set tie_word_embeddings to false.",
        )

    def _expected(self, model: ModelConfig, streams: int) -> dict[str, HFTensor]:
        """Experts come one by one or stacked, whichever the family prefers."""
        is_export = self._config["model_type"] == MODEL_TYPE
        is_stacked = any(name.endswith(".experts.gate_up_proj") for name in self._stored)
        if is_export and is_stacked:
            return tensors_in_memory(model, streams)
        family = naming_family(model) if is_export else families()[str(model.family)]
        joined = [form for form in family.joined(model) if form not in STACKED_EXPERTS]
        if is_stacked:
            joined = [*STACKED_EXPERTS, *joined]
            if family.names_when_stacked is not None:
                family = copy.copy(family)
                family.names = family.names_when_stacked or {}
        return hf_tensors(model, streams, family, joined)

    def _check(self, tensors: dict[str, HFTensor]) -> None:
        folder, missing = self._folder, tensors.keys() - self._stored.keys()
        unknown = [self._stored[name] for name in self._stored.keys() - tensors.keys()]
        require(
            HEAD not in missing or "score.weight" not in self._files.headers,
            f"{folder} is a classifier, such as a reward model, and has no {HEAD} to predict tokens with.",
        )
        problems = [f"{what} {_some(names)}" for what, names in (("lacks", missing), ("has unknown", unknown)) if names]
        require(not problems, f"{folder} does not match its config.json: it {', and '.join(problems)}.")
        for name, tensor in tensors.items():
            header = self._files.headers[self._stored[name]]
            require(
                header.shape == tensor.shape,
                f"{folder}: {name} has the shape {header.shape}, but config.json means {tensor.shape}.",
            )
            require(
                header.dtype in (*FLOATS, *QUANTISED),
                f"{folder}: {name} is stored as {header.dtype}. Of quantised weights, FP8, MXFP4 and INT4 are read, "
                "where config.json has their quantization_config.",
            )

    def read(self, key: str, index: SliceIndex) -> Tensor:
        name, tensor, member, part = self._places[key]
        read = partial(self._files.read, self._stored[name])
        merged = partial(self._adapter.read, name, of_base=read) if self._adapter else read
        return tensor.read_slice(member, part, index, merged)
