"""A stored model as a Hugging Face folder, checked against the training model."""

import gc
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from hdtrain.checkpoint.manifest import MANIFEST, Manifest, checkpoints
from hdtrain.checkpoint.reader import MASTER, WEIGHTS
from hdtrain.config.kernels import AUTO, KernelChoice
from hdtrain.config.lora import NO_LORA, LoRAConfig
from hdtrain.data.tokenizer import auto_tokenizer
from hdtrain.distributed import world
from hdtrain.distributed.placement import TensorSource
from hdtrain.distributed.speed import free_host_memory
from hdtrain.errors import require
from hdtrain.exporting.average import AveragedModel, MeanByDefinition, averaged
from hdtrain.exporting.card import write_card
from hdtrain.exporting.destination import check_destination, staged
from hdtrain.hf.export import DTYPES, Cast, export_config, exported_tensors, write_folder
from hdtrain.hf.modeling.kernels import SDPA_BACKENDS
from hdtrain.hf.tokens import quietly
from hdtrain.inference.causal_lm import default_device, default_dtype, logprobs
from hdtrain.inference.score import loaded, score
from hdtrain.spec.tensors import EVERY_TENSOR, parameter_count
from hdtrain.stored import AdaptedModel, StoredModel, open_finished, open_model
from hdtrain.torch_state import plain_torch
from hdtrain.training.lineage import lineage_of

log = logging.getLogger(__name__)

# On the mean difference of log-probabilities. Not on the largest: two experts that all but tie may swap.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_REFUSED = ", so nothing was written. --no-check exports it all the same."
_PASSAGE = (
    "The ferry leaves the north bank at seven, and the crossing takes twenty minutes when the river is low. In spring "
    "it takes longer, because the pilot has to steer upstream before she can turn towards the landing. Most of the "
    "passengers work in the town on the other side. They bring their bicycles, read the news, and talk about the "
    "bridge that the council has promised for eleven years. A ticket costs 2.50, and children travel free. When fog "
    "covers the water, the boat stays where it is, and everyone must take the road through the hills, which is 40 "
    "kilometres long. Nobody is surprised if the school then opens an hour late.\n\n"
)


@plain_torch()
def export(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    average: int | None = None,
    dtype: str | None = None,
    shard_gb: float = 5.0,
    overwrite: bool = False,
    check: bool = True,
    kernels: KernelChoice = AUTO,
) -> None:
    """Writes `model` to `folder`. `dtype` is fp32 or bf16; by default the model's own, if that keeps its update.

    With `average`, `model` is a stage, and the export is the mean of that many of its last checkpoints.
    """
    out = Path(folder).expanduser()
    require(dtype is None or dtype in DTYPES, f"The dtype is {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    require(0 < shard_gb < math.inf, f"The shard size is {shard_gb} GB, but must be above 0.")
    require(
        not (out / MANIFEST).exists() and not checkpoints(out),
        f"{out} is a checkpoint or a stage. Give the export a folder of its own.",
    )
    check_destination(out, overwrite)
    require(
        not (check and world.has_layout()),
        "The export's check cannot run while this process trains, as in a callback. Give check=False, or export "
        "once hdtrain.train has returned.",
    )
    stored = open_finished(os.fspath(model))
    stored = stored if average is None else averaged(stored, average)
    config = export_config(stored.served, stored.hd, stored.streams)
    require(out.resolve() != stored.folder.resolve(), f"{out} is the model itself. Name another folder.")
    with _still_there(stored):
        stored.verify()
        lineage, has_small_update = lineage_of(stored), stored.has_small_update
    if isinstance(stored, AveragedModel):
        lineage.stages[-1].averaged.extend(stored.steps)
    if stored.tokenizer is None:
        log.warning("%s has no tokenizer, so neither has the export.", stored.name)

    plain = "auto_map" not in config
    # A family's own code would drop a small update when it loads float32 weights as bf16. The modeling file does not.
    is_float32 = stored.precision == "fp32" or EVERY_TENSOR in stored.float32
    if dtype is None:
        dtype = "fp32" if is_float32 and not (plain and has_small_update) else "bf16"
    weights = Cast(stored.weights_for(DTYPES[dtype]), DTYPES[dtype], stored.float32)
    if dtype == "fp32" and not plain and has_small_update:
        config["hd_small_update"] = True
    with staged(out) as staging, _still_there(stored):
        tensors = exported_tensors(config, stored.model, stored.streams)
        write_folder(staging, config, tensors, weights, stored.tokenizer, shard_gb * 1e9)
        open_model(str(staging)).verify()
        if check:
            _check_tokenizer(stored, staging)
            _check_logprobs(stored, weights, staging, plain, kernels)
        lineage.write(staging)
        write_card(staging, out, stored, lineage, plain)
    kind = f"a plain {config['model_type']} model" if plain else f"n={stored.streams}, needs trust_remote_code=True"
    log.info("Exported %s to %s (%s; %s)", stored.name, out, dtype, kind)


@contextmanager
def _still_there(stored: StoredModel) -> Iterator[None]:
    """A running job may prune a checkpoint that is being read, or after a rollback save another under its name."""
    try:
        yield
    finally:
        for each in filter(None, stored.members if isinstance(stored, AveragedModel) else [stored.checkpoint]):
            require(
                (each.folder / MANIFEST).exists() and Manifest.read(each.folder).files == each.manifest.files,
                f"{each.folder} was pruned or replaced during the export, so nothing was written. Export again, or "
                "from a copy of the stage: `cp -al` makes one that takes no room.",
            )


def _check_tokenizer(stored: StoredModel, folder: Path) -> None:
    """Transformers may choose a tokenizer class by the model type, and some classes rebuild their own rules."""
    if stored.tokenizer is not None:
        text = _PASSAGE[:500] + " Naïve 2048 流\n\n  x"
        with quietly():
            ids = auto_tokenizer(folder).encode(text)
        require(
            [ids] == stored.tokenizer.encode([text]),
            f"Transformers tokenises text differently with the export than training did{_REFUSED}",
        )


def _check_logprobs(stored: StoredModel, weights: Cast, folder: Path, plain: bool, kernels: KernelChoice) -> None:
    from transformers import AutoModelForCausalLM

    from hdtrain.hf.modeling_hidden_decoding import HiddenDecodingForCausalLM

    device = default_device()
    dtype = default_dtype(device)
    needed = 1.5 * dtype.itemsize * parameter_count(stored.model, stored.streams) + 2**28
    free = min(free_host_memory(), torch.cuda.mem_get_info()[0] if device.type == "cuda" else math.inf)
    if needed > free:
        log.warning(
            "The export's outputs are not checked: that needs %.1f GB, and %.1f GB are free.", needed / 1e9, free / 1e9
        )
        return

    ids = _check_tokens(stored)

    def by_trainer(source: TensorSource, lora: LoRAConfig = NO_LORA) -> Tensor:
        with loaded(stored, source, kernels, lora) as trainer:
            (values,) = score(trainer, [ids])
        del trainer
        gc.collect()  # only one model is in memory at a time
        return torch.tensor(values)

    source, lora = _as_trained(stored)
    is_narrow = weights.dtype == torch.bfloat16
    is_finer = stored.precision == "fp32" or stored.float32 or lora.rank or isinstance(stored, AdaptedModel)
    is_rounded = (is_narrow and is_finer) or (stored.precision != "fp32" and stored.has_small_update)
    trained = by_trainer(source, lora)
    if isinstance(stored, AveragedModel):
        is_rounded = is_narrow
        if is_narrow:  # the tolerance for rounding would hide a wrong mean
            _compare(by_trainer(stored.masters), trained, "the mean's, before rounding,", TOLERANCE[dtype])
    alike = nearest = None
    if is_rounded and dtype == torch.float32:  # arithmetic in bf16 would drown what these two show
        alike = by_trainer(weights)
        if is_narrow and stored.has_small_update:
            nearest = by_trainer(replace(weights, source=stored.masters))
    exported = (AutoModelForCausalLM if plain else HiddenDecodingForCausalLM).from_pretrained(folder, dtype=dtype)
    with sdpa_kernel(list(SDPA_BACKENDS)):  # a plain model does not ask for them itself
        found = torch.tensor(logprobs(exported.to(device), ids))

    _compare(found, trained, "the trainer's", TOLERANCE[torch.bfloat16 if is_rounded else dtype])
    if alike is not None:
        _compare(found, alike, "the trainer's on the exported weights", TOLERANCE[dtype])
    if nearest is not None and (at_stake := (trained - nearest).abs().mean()) > TOLERANCE[dtype]:
        require((found - nearest).abs().mean() > at_stake / 10, f"Rounding has dropped the model's update{_REFUSED}")


def _compare(found: Tensor, expected: Tensor, whose: str, tolerance: float) -> None:
    errors = (found - expected).abs()
    difference = (
        f"The export's log-probabilities differ from {whose} by {errors.mean():.1e} on average and "
        f"{errors.max():.1e} at most, over {len(found) + 1} tokens"
    )
    require(errors.mean() <= tolerance, difference + _REFUSED)
    log.info("%s", difference)


def _as_trained(stored: StoredModel) -> tuple[TensorSource, LoRAConfig]:
    """With a small update in full, and adapters beside their weights: nothing is merged or rounded for the export."""
    if isinstance(stored, AveragedModel):
        return MeanByDefinition(stored.members), NO_LORA
    if stored.checkpoint is None:
        return stored.weights, NO_LORA
    prefix = MASTER if stored.has_small_update else WEIGHTS
    return stored.checkpoint.section(prefix, merged=False), stored.checkpoint.manifest.config.lora


def _check_tokens(stored: StoredModel) -> list[int]:
    """Enough to pass the shortest window, if it is short. Text where possible: rounding matters more on noise."""
    window = min((layer.window for layer in stored.plan.layers if layer.window), default=0)
    length = 128 + (window if window <= 512 else 0)
    if stored.tokenizer is not None and stored.tokenizer.size <= stored.model.vocab:
        return stored.tokenizer.encode([_PASSAGE * 6])[0][:length]
    return torch.randint(stored.model.vocab, (length,), generator=torch.Generator().manual_seed(0)).tolist()
