"""A trained model on disk, whatever its format: what MODEL and init.checkpoint name."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from hdtrain.checkpoint.manifest import MANIFEST, TOKENIZER, checkpoints, checksum, damage
from hdtrain.checkpoint.reader import MASTER, WEIGHTS, Checkpoint, Section
from hdtrain.config.checks import check_model
from hdtrain.config.model import HDConfig, ModelConfig, MoEConfig
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.distributed.placement import TensorSource
from hdtrain.errors import UserError, prefixed, require
from hdtrain.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, adapter_settings
from hdtrain.hf.config import model_config, read_json
from hdtrain.hf.export_config import MODEL_TYPE, read_stream_config
from hdtrain.hf.small_update import Rounded, is_small_update
from hdtrain.hf.tokens import carry_generation_config, quietly
from hdtrain.hf.weights import SafetensorsWeights
from hdtrain.hub import TOKENIZER_FILES, local_folder
from hdtrain.method.plan import Plan, make_plan
from hdtrain.spec.lora import A
from hdtrain.spec.tensors import is_among_patterns, pattern_of, tensor_shapes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """Opening one reads its configuration alone, or an adapter. Weights and tokenizer are fetched when first used."""

    name: str
    model: ModelConfig
    hd: HDConfig
    streams: int
    checkpoint: Checkpoint | None = None  # ours, with optimizer state and a data position
    named_by_stage: bool = False  # so it is whichever checkpoint was the newest

    @property
    def unfinished(self) -> str | None:
        """How far its stage has come, if it was named by that stage's folder and training has not reached the end."""
        if self.checkpoint is None or not self.named_by_stage or (saved := self.checkpoint.manifest).finished:
            return None
        return f"{self.folder.parent} is unfinished, at step {saved.progress.step:,} of {saved.config.steps:,}."

    @property
    def plan(self) -> Plan:
        return make_plan(self.model, self.hd, self.streams)

    @property
    def trained_length(self) -> int | None:
        """A pair's sides are two documents, and so its sequence may be twice the context."""
        if self.checkpoint is None:
            return None
        data, context = self.checkpoint.manifest.config.data, self.model.max_length
        return min(data.seq_len, max(context, data.seq_len // 2)) if data.pairs and context else data.seq_len

    @property
    def served(self) -> ModelConfig:
        """The model, with the context that training gave it, its base's included: tools cut their input there."""
        if self.checkpoint is None:
            return self.model
        saved = self.checkpoint.manifest
        inherited = (self.model.max_length or 0) if saved.config.init.checkpoint else 0
        if any(layer.positions == "physical" for layer in self.plan.layers):
            inherited //= self.streams  # a token takes that many of the base's positions
        trained = (self.trained_length or 0) if saved.progress.step or not inherited else 0
        return replace(self.model, max_length=max(inherited, trained))

    @cached_property
    def folder(self) -> Path:
        return local_folder(self.name, [*TOKENIZER_FILES, "model*.safetensors"])

    @cached_property
    def weights(self) -> Section | SafetensorsWeights:
        if self.checkpoint is not None:
            return self.checkpoint.section(WEIGHTS)
        return SafetensorsWeights(self.folder, self.model, self.streams)

    @property
    def masters(self) -> TensorSource:
        """Its weights with all the digits that it has."""
        return self.checkpoint.section(MASTER) if self.checkpoint else self.weights

    @cached_property
    def has_small_update(self) -> bool:
        """Whether the nearest bf16 values would lack a part of what it has learnt."""
        shapes = tensor_shapes(self.model, self.streams)
        return is_small_update(self.masters, {key: shape for key, shape in shapes.items() if self._is_finer(key)})

    def weights_for(self, dtype: torch.dtype) -> TensorSource:
        """For a model in `dtype`. What was trained in bf16 has the same values in either, but for merged adapters."""
        is_wide = dtype == torch.float32
        if (is_wide and self.precision == "fp32") or not self.has_small_update:
            return self.weights
        if is_wide:
            return Rounded(self.masters, lambda key: is_among_patterns(key, self.float32) or self._is_adapted(key))
        return Rounded(self.masters, lambda key: pattern_of(key) in self.float32)

    def _is_adapted(self, key: str) -> bool:
        return self.checkpoint is not None and self.checkpoint.has(WEIGHTS + key + A)

    def _is_finer(self, key: str) -> bool:
        """Whether it may have more digits than bf16."""
        has_master = self.checkpoint is not None and self.checkpoint.has(MASTER + key)
        return self.precision == "fp32" or has_master or self._is_adapted(key)

    @property
    def precision(self) -> str:
        weights = self.weights
        return weights.checkpoint.manifest.precision if isinstance(weights, Section) else weights.precision

    @property
    def float32(self) -> frozenset[str]:
        """The patterns of the tensors that were published in float32."""
        weights = self.weights
        return frozenset(weights.checkpoint.manifest.float32) if isinstance(weights, Section) else weights.float32

    def fingerprint(self, apply: Callable[[Callable[[Path], str], list[Path]], Iterable[str]] = map) -> str:
        """Of its weight files. `apply` may share out the reading of those that bring no checksums."""
        if isinstance(weights := self.weights, Section):
            files = weights.checkpoint.manifest.files
            sums = [files[name] for name in sorted(files) if name.endswith(".distcp")]
        else:
            sums = list(apply(checksum, weights.paths))
        return hashlib.sha256(" ".join(sums).encode()).hexdigest()[:16]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.checkpoint is not None:
            return Tokenizer.from_saved(self.folder / TOKENIZER) if (self.folder / TOKENIZER).is_dir() else None
        folder = local_folder(self.name, TOKENIZER_FILES)  # a plan needs no weights
        return _tokenizer_in(folder, folder)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Fails if this rank's share of the files is damaged, or if Hugging Face weights do not fit their config."""
        if isinstance(self.weights, Section) and (problem := damage(self.folder, rank, ranks)):
            raise UserError(problem)


@dataclass(frozen=True, kw_only=True)
class AdaptedModel(StoredModel):
    """A folder with PEFT's adapter, which names its base."""

    base: StoredModel
    adapter: Adapter

    @cached_property
    def folder(self) -> Path:
        return local_folder(self.name, [*TOKENIZER_FILES, ADAPTER_WEIGHTS])

    @cached_property
    def weights(self) -> SafetensorsWeights:
        return SafetensorsWeights(self.base.folder, self.base.model, self.streams, self.adapter)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return _tokenizer_in(self.folder, self.base.folder) or self.base.tokenizer

    def _is_adapted(self, key: str) -> bool:
        return True  # any tensor may be, and a sample is cheap to read


def _tokenizer_in(folder: Path, model_folder: Path) -> Tokenizer | None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    with quietly():
        return carry_generation_config(load_tokenizer(str(folder)), model_folder)


def open_checkpoint(folder: Path) -> StoredModel:
    checkpoint = Checkpoint(folder)
    config = checkpoint.manifest.config
    model = config.model
    if config.is_tuning and not model.moe.bias_rate:  # that was the stage's, and pretraining on from it needs a rate
        model = replace(model, moe=replace(model.moe, bias_rate=MoEConfig.bias_rate))
    return StoredModel(str(folder), model, config.hd, config.stage.streams, checkpoint)


def open_model(name: str) -> StoredModel:
    """A stage folder (its newest checkpoint), a checkpoint folder, a Hugging Face folder or adapter, or a hub name."""
    stored = _open(name)
    if stored.unfinished:
        log.warning("%s That step is used.", stored.unfinished)
    return stored


def open_finished(name: str, key: str | None = None) -> StoredModel:
    """For what is built on a model: a stopped run ends with status 0, so a script goes on as if it were done."""
    with prefixed(key) if key else nullcontext():
        stored = _open(name)
        require(not stored.unfinished, f"{stored.unfinished} Train it to its end, or name that step: {stored.name}")
    return stored


def _open(name: str) -> StoredModel:
    folder = local_folder(name, ["config.json", ADAPTER_CONFIG])
    if (folder / MANIFEST).exists():
        return open_checkpoint(folder)
    if found := checkpoints(folder):
        return replace(open_checkpoint(found[-1]), named_by_stage=True)
    if stages := sorted(str(stage) for stage in folder.iterdir() if stage.is_dir() and checkpoints(stage)):
        raise UserError(f"{name} is a run. Name one of its stages: {', '.join(stages)}.")
    return _open_adapter(name, folder) if (folder / ADAPTER_CONFIG).is_file() else _open_hugging_face(name, folder)


def _open_adapter(name: str, folder: Path) -> AdaptedModel:
    base_name = adapter_settings(folder)["base_model_name_or_path"]
    with prefixed(f"{name} is an adapter of base_model_name_or_path in its {ADAPTER_CONFIG}"):
        base = _open_hugging_face(base_name, local_folder(base_name, ["config.json"]))
    adapter = Adapter(local_folder(name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS]), base.model)
    return AdaptedModel(name, adapter.model, base.hd, base.streams, base=base, adapter=adapter)


def _open_hugging_face(name: str, folder: Path) -> StoredModel:
    require((folder / "config.json").is_file(), f"{name} holds neither a checkpoint nor a Hugging Face config.json.")
    values, where = read_json(folder / "config.json"), f"{name}/config.json"
    if values.get("model_type") == MODEL_TYPE:
        return StoredModel(name, *read_stream_config(values, where))
    model = model_config(values, where)
    check_model(model)
    return StoredModel(name, model, HDConfig(), streams=1)
