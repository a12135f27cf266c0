"""One stage, from its source or its newest checkpoint to the end of its budget."""

import gc
import json
import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain.checkpoint.manifest import Manifest, Progress, checkpoints
from hdtrain.checkpoint.state import owned_pieces, restore
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.data.stage import StageData
from hdtrain.engine import world
from hdtrain.engine.settings import execution_of
from hdtrain.method.plan import make_plan
from hdtrain.method.ranks import micro_batch_size
from hdtrain.method.schedule import learning_rate
from hdtrain.method.tensors import parameter_count
from hdtrain.model.pipeline import build_chunks
from hdtrain.model.sources import RandomWeights, Replicated
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training.chain import stage_folder
from hdtrain.training.changes import report_new_function
from hdtrain.training.metrics import Reporter
from hdtrain.training.step import Trainer
from hdtrain.training.validation import describe, validate

log = logging.getLogger(__name__)


def build_trainer(config: Config, source: StoredModel | None) -> Trainer:
    """The stage's model, grown from `source` or else from the seed. Call inside `world.layout`."""
    plan = make_plan(config.model, config.hd, config.stage.streams)
    if source is None:
        weights = Replicated(RandomWeights(config.model, config.train.seed), 1)
    else:
        weights = Replicated(source.weights, source.streams)
    checkpoint = source.checkpoint if source else None
    chunks = build_chunks(plan, execution_of(config), config.data.seq_len, None if checkpoint else weights)
    trainer = Trainer(chunks, config.optim, micro_batch_size(config, dist.get_world_size()))
    if checkpoint:
        restore(chunks, trainer.optimizer, checkpoint)
    return trainer


def _release_memory() -> None:
    gc.collect()  # a model and its gradient hooks refer to each other
    torch.cuda.empty_cache()


class Stage:
    """Build and run it inside `world.layout`. `data` is None only where there is nothing to train or validate on."""

    def __init__(self, config: Config, source: StoredModel | None, data: StageData | None) -> None:
        _release_memory()
        self.config, self.data, self.folder = config, data, stage_folder(config)
        self._describe()
        if saved := checkpoints(self.folder):
            source = open_checkpoint(saved[-1])
        self.progress = source.checkpoint.manifest.progress if source and source.checkpoint else Progress()
        if saved or source is None:
            self.trainer = build_trainer(config, source)
        else:
            self.progress = replace(self.progress, step=0, tokens=0)
            self._grow(source)
        self.blend = data.blend(self.progress.data) if data else None
        self.writer = CheckpointWriter(self.folder, data.tokenizer if data else None, config.checkpoint.keep)
        self.reporter = Reporter(config, self.folder, self.progress.step) if dist.get_rank() == 0 else None

    def _describe(self) -> None:
        config = self.config
        world.on_first_rank(lambda: self.folder.mkdir(parents=True, exist_ok=True))
        plan = make_plan(config.model, config.hd, config.stage.streams)
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(layer.kind for layer in plan.layers).items())
        log.info(
            "%s: %s parameters; layers: %s; %d mirrored; %s on %d × %s",
            config.stage.name,
            f"{parameter_count(config.model, plan.streams):,}",
            kinds,
            config.model.mirror_layers,
            execution_of(config).precision,
            dist.get_world_size(),
            world.device().type,
        )
        for line in self.data.describe() if self.data else ():
            log.info("%s: %s", config.stage.name, line)

    def _grow(self, source: StoredModel) -> None:
        """Builds the trainer from `source`, with the validation loss of each on the same text."""
        config, before = self.config, {}
        report_new_function(source, config)
        if self.data is not None and self.data.validation:
            execution = execution_of(config)
            chunks = build_chunks(source.plan, execution, config.data.seq_len, source.weights)
            before = validate(chunks, self.data, micro_batch_size(config, dist.get_world_size()))
            del chunks
            _release_memory()
        self.trainer = build_trainer(config, source)
        if before:
            after = self._validate()
            event = f"expansion from n={source.streams} to n={config.stage.streams}"
            for when, result in (("before", before), ("after", after)):
                log.info("%s: validation loss %s %s: %s", config.stage.name, when, event, describe(result))
            record = json.dumps({"from_streams": source.streams, "before": before, "after": after})
            world.on_first_rank(lambda: (self.folder / "expansion.json").write_text(record + "\n"))

    def run(self) -> None:
        config = self.config
        try:
            for step in range(self.progress.step + 1, config.steps + 1):
                line = self._train_step(step)
                if step == config.steps or _is_due(step, config.train.valid_every):
                    line |= self._validate()
                if self.reporter:
                    self.reporter.record(line)
                if step < config.steps and _is_due(step, config.checkpoint.every):
                    self._save()
            self._save()
            self.writer.wait()
        finally:
            if self.reporter:
                self.reporter.close()

    def _train_step(self, step: int) -> dict[str, Any]:
        assert self.blend is not None
        config, started = self.config, time.perf_counter()
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        lr = learning_rate(config, step)
        result = self.trainer.step(self.blend.take(config.train.global_batch, rank, ranks), lr)
        torch.cuda.synchronize()
        self.progress = Progress(
            step=step,
            tokens=self.progress.tokens + config.step_tokens,
            total_tokens=self.progress.total_tokens + config.step_tokens,
            optimizer_steps=self.trainer.optimizer.steps_taken,
            data=self.blend.position(),
        )
        line = {
            "step": step,
            "tokens": self.progress.tokens,
            "total_tokens": self.progress.total_tokens,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "step_time": time.perf_counter() - started,
        }
        return line if result.balance_loss is None else line | {"balance_loss": result.balance_loss}

    def _validate(self) -> dict[str, float]:
        return validate(self.trainer.chunks, self.data, self.trainer.micro_batch)

    def _save(self) -> None:
        if self.reporter:
            self.reporter.sync()
        manifest = Manifest(self.config, execution_of(self.config).precision, self.progress)
        self.writer.save(owned_pieces(self.trainer.chunks, self.trainer.optimizer), manifest)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
