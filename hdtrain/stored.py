"""A trained model on disk, whatever its format: what MODEL and init.checkpoint name."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from hdtrain.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER,
    Manifest,
    checkpoint_step,
    checkpoints,
    checksum,
    damage,
    stage_folder,
)
from hdtrain.checkpoint.reader import MASTER, WEIGHTS, Checkpoint, Section
from hdtrain.config.checks import check_model
from hdtrain.config.model import HDConfig, ModelConfig, MoEConfig
from hdtrain.config.schema import Config
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.distributed.placement import TensorSource
from hdtrain.errors import UserError, prefixed, require
from hdtrain.files import any_path, is_url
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


def _trained_length(config: Config) -> int:
    """A pair's sides are two documents, and so its sequence may be twice the context."""
    data, context = config.data, config.model.max_length
    return min(data.seq_len, max(context, data.seq_len // 2)) if data.pairs and context else data.seq_len


def served_context(config: Config, *, has_trained: bool) -> int:
    """Of a stage's checkpoint."""
    inherited = (config.model.max_length or 0) if config.init.checkpoint else 0
    if any(layer.positions == "physical" for layer in make_plan(config.model, config.hd, config.stage.streams).layers):
        inherited //= config.stage.streams  # a token takes that many of the base's positions
    return max(inherited, _trained_length(config) if has_trained or not inherited else 0)


@dataclass(frozen=True)
class StoredModel:
    """Opening one reads its configuration alone, or an adapter. Weights and tokenizer are fetched when first used."""

    name: str
    model: ModelConfig
    hd: HDConfig
    streams: int
    checkpoint: Checkpoint | None = None  # ours, with optimizer state and a data position
    named_by_stage: bool = False  # so it is whichever checkpoint was the newest
    run_cache: Path | None = field(default=None, compare=False)  # takes what a URL names

    @property
    def unfinished(self) -> str | None:
        """How far its stage has come, if it was named by that stage's folder and training has not reached the end."""
        if self.checkpoint is None or not self.named_by_stage or (saved := self.checkpoint.manifest).finished:
            return None
        return f"{os.path.dirname(self.name)} is unfinished, at step {saved.progress.step:,} of {saved.config.steps:,}."

    def is_of(self, config: Config) -> bool:
        """Whether it is a checkpoint of that very stage."""
        return self.checkpoint is not None and Path(self.name).parent == stage_folder(config)

    @property
    def plan(self) -> Plan:
        return make_plan(self.model, self.hd, self.streams)

    @property
    def trained_length(self) -> int | None:
        return _trained_length(self.checkpoint.manifest.config) if self.checkpoint else None

    @property
    def served(self) -> ModelConfig:
        """The model, with the context that training gave it, its base's included: tools cut their input there."""
        if self.checkpoint is None:
            return self.model
        saved = self.checkpoint.manifest
        return replace(self.model, max_length=served_context(saved.config, has_trained=saved.progress.step > 0))

    @cached_property
    def folder(self) -> Path:
        if self.checkpoint is not None:
            return self.checkpoint.folder
        return local_folder(self.name, [*TOKENIZER_FILES, "model*.safetensors"], self.run_cache, large=True)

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
        """A plan needs it, and no weights."""
        if self.checkpoint is not None:
            saved = local_folder(self.name, [f"{TOKENIZER}/*"], self.run_cache) / TOKENIZER
            return Tokenizer.from_saved(saved) if saved.is_dir() else None
        folder = local_folder(self.name, TOKENIZER_FILES, self.run_cache)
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
        return local_folder(self.name, [*TOKENIZER_FILES, ADAPTER_WEIGHTS], self.run_cache)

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


class _CheckpointInStore(Checkpoint):
    """All but its manifest is fetched when first used."""

    def __init__(self, url: str, run_cache: Path) -> None:
        self._url, self._run_cache = url, run_cache
        with prefixed(url):
            self.manifest = Manifest.read(local_folder(url, [MANIFEST], run_cache))

    @cached_property
    def folder(self) -> Path:  # type: ignore[override]
        return local_folder(self._url, ["*"], self._run_cache, large=True)


def open_checkpoint(folder: Path) -> StoredModel:
    return _of_checkpoint(str(folder), Checkpoint(folder))


def _of_checkpoint(name: str, checkpoint: Checkpoint) -> StoredModel:
    config = checkpoint.manifest.config
    model = config.model
    if config.is_tuning and not model.moe.bias_rate:  # that was the stage's, and pretraining on from it needs a rate
        model = replace(model, moe=replace(model.moe, bias_rate=MoEConfig.bias_rate))
    return StoredModel(name, model, config.hd, config.stage.streams, checkpoint)


def open_model(name: str, run_cache: Path | None = None) -> StoredModel:
    """A stage folder (its newest checkpoint), a checkpoint folder, a Hugging Face folder or adapter, or a hub name.

    With a `run_cache`, any of those folders may be a URL.
    """
    stored = _open(name, run_cache)
    if stored.unfinished:
        log.warning("%s That step is used.", stored.unfinished)
    return stored


def open_finished(name: str, key: str | None = None, run_cache: Path | None = None) -> StoredModel:
    """For what is built on a model: a stopped run ends with status 0, so a script goes on as if it were done."""
    with prefixed(key) if key else nullcontext():
        stored = _open(name, run_cache)
        require(not stored.unfinished, f"{stored.unfinished} Train it to its end, or name that step: {stored.name}")
    return stored


def _open(name: str, run_cache: Path | None) -> StoredModel:
    descriptions = ["config.json", ADAPTER_CONFIG]
    in_store = run_cache is not None and is_url(name)
    folder = any_path(name, run_cache) if in_store else local_folder(name, descriptions)
    found = [folder] if (folder / MANIFEST).exists() else _checkpoints(folder)
    if found:
        checkpoint = _CheckpointInStore(str(found[-1]), run_cache) if in_store and run_cache else Checkpoint(found[-1])
        stored = _of_checkpoint(str(found[-1]), checkpoint)
        return replace(stored, named_by_stage=found[-1] != folder, run_cache=run_cache)
    if folder.is_dir() and (stages := sorted(str(stage) for stage in folder.iterdir() if _checkpoints(stage))):
        raise UserError(f"{name} is a run. Name one of its stages: {', '.join(stages)}.")
    folder = local_folder(name, descriptions, run_cache) if in_store else folder
    if (folder / ADAPTER_CONFIG).is_file():
        return _open_adapter(name, folder, run_cache)
    return replace(_open_hugging_face(name, folder), run_cache=run_cache)


def _checkpoints(folder: Path) -> list[Path]:
    """A store cannot rename, so there a checkpoint is whole once it has its manifest."""
    if not folder.is_dir():
        return []
    if isinstance(folder, Path):
        return checkpoints(folder)
    steps = (path for path in folder.iterdir() if re.fullmatch(r"step_\d+", path.name))
    return sorted((path for path in steps if (path / MANIFEST).exists()), key=checkpoint_step)


def _open_adapter(name: str, folder: Path, run_cache: Path | None) -> AdaptedModel:
    base_name = adapter_settings(folder)["base_model_name_or_path"]
    with prefixed(f"{name} is an adapter of base_model_name_or_path in its {ADAPTER_CONFIG}"):
        base = _open_hugging_face(base_name, local_folder(base_name, ["config.json"], run_cache))
    base = replace(base, run_cache=run_cache)
    adapter = Adapter(local_folder(name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], run_cache), base.model)
    return AdaptedModel(name, adapter.model, base.hd, base.streams, run_cache=run_cache, base=base, adapter=adapter)


def _open_hugging_face(name: str, folder: Path) -> StoredModel:
    require((folder / "config.json").is_file(), f"{name} holds neither a checkpoint nor a Hugging Face config.json.")
    values, where = read_json(folder / "config.json"), f"{name}/config.json"
    if values.get("model_type") == MODEL_TYPE:
        return StoredModel(name, *read_stream_config(values, where))
    model = model_config(values, where)
    check_model(model)
    return StoredModel(name, model, HDConfig(), streams=1)
