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

from hdtrain.backbone.tensors import parameter_count
from hdtrain.checkpoint.manifest import Manifest, Progress
from hdtrain.checkpoint.reader import MASTER
from hdtrain.checkpoint.state import owned_pieces, restore
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.data.stage import StageData
from hdtrain.engine import speed, world
from hdtrain.engine.settings import Execution
from hdtrain.method.growth import noisy_streams
from hdtrain.method.plan import make_plan
from hdtrain.model.pipeline import build_chunks
from hdtrain.model.placement import TensorSource
from hdtrain.model.sources import RandomWeights, Replicated, WithNoise
from hdtrain.model.trainer import Trainer
from hdtrain.stored import StoredModel
from hdtrain.training import guard
from hdtrain.training.allocation import device_micro_batch
from hdtrain.training.chain import stage_folder
from hdtrain.training.changes import report_new_function
from hdtrain.training.meter import Meter, expert_extremes, expert_shares
from hdtrain.training.metrics import Reporter
from hdtrain.training.profiling import profiled
from hdtrain.training.saver import Saver
from hdtrain.training.schedule import frozen_parts, learning_rate
from hdtrain.training.stop import StopRequest
from hdtrain.training.validation import Validation, describe, validate

log = logging.getLogger(__name__)


def build_trainer(config: Config, execution: Execution, source: StoredModel | None) -> Trainer:
    """The stage's model, grown from `source` or else from the seed. Call inside `world.layout`."""
    plan = make_plan(config.model, config.hd, config.stage.streams)
    streams, checkpoint = source.streams if source else 1, source.checkpoint if source else None

    def grown(weights: TensorSource) -> TensorSource:
        noisy = noisy_streams(streams, plan.streams, config.model.tied_head) if config.train.table_noise else ()
        return WithNoise(Replicated(weights, streams), noisy, config.train.table_noise, config.train.seed, config.model)

    weights = source.weights if source else RandomWeights(config.model, config.train.seed, world.device())
    chunks = build_chunks(plan, execution, config.data.seq_len, None if checkpoint else grown(weights))
    trainer = Trainer(chunks, config.optim, device_micro_batch(config))
    if checkpoint:
        restore(chunks, trainer.optimizer, checkpoint, grown(checkpoint.section(MASTER)))
    return trainer


def _release_memory() -> None:
    gc.collect()  # a model and its gradient hooks refer to each other
    torch.cuda.empty_cache()


class Stage:
    """Build and run it inside `world.layout`.

    `source` is the run's newest checkpoint, which may be this stage's own, or else init.checkpoint. `data` is None
    only where there is nothing to train or validate on.
    """

    def __init__(
        self, config: Config, execution: Execution, source: StoredModel | None, data: StageData | None
    ) -> None:
        _release_memory()
        speed.reset_peak_memory()
        self.config, self.execution, self.data, self.folder = config, execution, data, stage_folder(config)
        self._describe()
        self.progress = source.checkpoint.manifest.progress if source and source.checkpoint else Progress()
        if source is None or (source.checkpoint and source.checkpoint.folder.parent == self.folder):
            self.trainer = build_trainer(config, execution, source)
        else:
            self.progress = replace(self.progress, step=0, tokens=0, recent_norms=[])
            self._grow(source)
        self.blend = data.blend(self.progress.data) if data else None
        self.meter = Meter(config, self.trainer.chunks[0].plan)
        self.expert_load = torch.empty(0, 0)  # of the last step
        self.writer = CheckpointWriter(self.folder, data.tokenizer if data else None, config.checkpoint)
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
            self.execution.precision,
            dist.get_world_size(),
            world.device().type,
        )
        for line in self.data.describe() if self.data else ():
            log.info("%s: %s", config.stage.name, line)

    def _grow(self, source: StoredModel) -> None:
        """Builds the trainer from `source`, with the validation loss of each on the same text."""
        config, before = self.config, {}
        report_new_function(source, config)
        old, new = source.streams, config.stage.streams
        if config.train.table_noise and new > old and not noisy_streams(old, new, config.model.tied_head):
            log.warning(
                "train.table_noise has no table to act on at n=%d: one is the head, and one the final stream's.", new
            )
        if self.data is not None and (self.data.validation or self.data.validation_sets):
            chunks = build_chunks(source.plan, self.execution, config.data.seq_len, source.weights)
            before = validate(chunks, self.data, device_micro_batch(config)).metrics
            del chunks
            _release_memory()
        self.trainer = build_trainer(config, self.execution, source)
        if before:
            after = self._validate().metrics
            event = f"expansion from n={old} to n={new}" if new > old else f"taking the model over at n={new}"
            for when, result in (("before", before), ("after", after)):
                log.info("%s: validation loss %s %s: %s", config.stage.name, when, event, describe(result))
            record = json.dumps({"from_streams": source.streams, "before": before, "after": after})
            world.on_first_rank(lambda: (self.folder / "expansion.json").write_text(record + "\n"))

    def run(self, stop: StopRequest) -> bool:
        """Returns whether the stage is finished. If it is not, it was asked to stop and has saved."""
        stop.defer_interrupts()
        failed = True
        try:
            self._train(stop)
            failed = False
        finally:
            self.writer.close()
            if self.reporter:
                self.reporter.close(failed)
        return self.progress.step == self.config.steps

    def _train(self, stop: StopRequest) -> None:
        config, saver = self.config, Saver(self.config, self.progress.step, self.writer, self._save)
        if config.steps == 0:
            saver.after_step(self.progress, stop)
        for step in range(self.progress.step + 1, config.steps + 1):
            with profiled(config, step):
                line = self._train_step(step)
            if step == config.steps or (config.train.valid_every and step % config.train.valid_every == 0):
                validation = self._validate()
                line |= validation.metrics
                if self.reporter and validation.detail:
                    self.reporter.record_validation(step, validation.detail)
            if self.reporter:
                self.reporter.record(line)
            if symptom := guard.divergence(config, self.progress, line.get("valid_loss", 0.0)):
                self.writer.wait()
                raise guard.diverged(config, self.progress, symptom)
            if saver.after_step(self.progress, stop):
                break

    def _train_step(self, step: int) -> dict[str, Any]:
        assert self.blend is not None
        config, before, started = self.config, self.progress, time.perf_counter()
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        samples, lr = self.blend.take(config.train.global_batch, rank, ranks), learning_rate(config, step)
        result = self.trainer.step(samples, lr, guard.largest_norm(config, before), frozen_parts(config, step))
        torch.cuda.synchronize()
        cost = self.meter.measure(samples, time.perf_counter() - started)
        after = replace(
            before,
            step=step,
            tokens=before.tokens + config.step_tokens,
            total_tokens=before.total_tokens + config.step_tokens,
            total_flops=before.total_flops + cost["flops"],
            optimizer_steps=self.trainer.optimizer.steps_taken,
            data=self.blend.position(),
        )
        self.progress, self.expert_load = guard.judge(config, after, result), result.expert_load
        return {
            **{name: getattr(after, name) for name in ("step", "tokens", "total_tokens", "total_flops")},
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            **cost,
            **expert_extremes(result.expert_load),
            **({} if result.balance_loss is None else {"balance_loss": result.balance_loss}),
            **({} if result.applied else {"skipped": True}),
        }

    def _validate(self) -> Validation:
        return validate(self.trainer.chunks, self.data, self.trainer.micro_batch)

    def _save(self) -> None:
        if self.reporter:
            self.reporter.sync()
            if self.expert_load.numel():
                self.reporter.record_expert_load(self.progress.step, expert_shares(self.expert_load).tolist())
        manifest = Manifest(self.config, self.execution.precision, self.progress)
        self.writer.save(owned_pieces(self.trainer.chunks, self.trainer.optimizer), manifest)
