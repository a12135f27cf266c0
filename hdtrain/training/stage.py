"""One stage, from its source or its newest checkpoint to the end of its budget."""

import gc
import logging
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain.checkpoint.manifest import Manifest, Progress, checkpoint_name, stage_folder
from hdtrain.checkpoint.state import owned_slices
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.data.loader.prefetch import Prefetcher, Taken
from hdtrain.data.loader.stage import StageData
from hdtrain.distributed import speed, world
from hdtrain.distributed.settings import Execution
from hdtrain.errors import UserError, require
from hdtrain.optim.schedule import learning_rate
from hdtrain.spec.trainable import Trainable
from hdtrain.step.timers import Phase
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training import expansion, guard
from hdtrain.training.batches import stream_of, with_reading
from hdtrain.training.benchmarks import Benchmarks
from hdtrain.training.callbacks import Callbacks, RunningStage
from hdtrain.training.changes import changed_training, listed
from hdtrain.training.description import describe_stage
from hdtrain.training.initial_state import InitialState
from hdtrain.training.lineage import lineage_of
from hdtrain.training.monitoring.meter import Meter, expert_shares, step_metrics
from hdtrain.training.monitoring.metrics import Reporter
from hdtrain.training.new_tokens import new_rows
from hdtrain.training.plugins import BY_KEYS, Plugins
from hdtrain.training.reference import open_reference
from hdtrain.training.saver import CannotGoOn, Saver, between_steps, causes_raised
from hdtrain.training.start import Modules, save_frozen
from hdtrain.training.stop import StopRequest
from hdtrain.training.untrained_tokens import distinguishing_shifts
from hdtrain.training.validation import validate, validate_objective

log = logging.getLogger(__name__)


def _release_memory() -> None:
    gc.collect()  # a model and its gradient hooks refer to each other
    torch.cuda.empty_cache()


class Stage:
    """Build and run it inside `world.layout`.

    `source` is the run's newest checkpoint, which may be this stage's own, or else init.checkpoint, whose
    fingerprint is `base`.
    """

    def __init__(
        self,
        config: Config,
        execution: Execution,
        source: StoredModel | None,
        data: StageData,
        micro_batch: int,
        plugins: Plugins = BY_KEYS,
        base: str | None = None,
    ) -> None:
        _release_memory()
        speed.reset_peak_memory()
        execution = replace(execution, float32=source.float32) if source else execution
        self.config, self.execution, self.data, self.folder = config, execution, data, stage_folder(config)
        self._plugins, self._objective = plugins, plugins.objective(config)
        self._reference = open_reference(config, self._objective)
        world.on_first_rank(lambda: self.folder.mkdir(parents=True, exist_ok=True))
        world.on_first_rank(lambda: (self.folder / guard.DIVERGED).unlink(missing_ok=True))
        describe_stage(config, execution, self._reference, data)
        self._state = self._state_from(source)
        self._state.describe()
        self.progress = self._first_progress(source, base)

        taken_over = None if self._state.resumed else source
        self._benchmarks = benchmarks = Benchmarks(config, data.tokenizer, micro_batch)
        before = taken_over and expansion.measure_before(taken_over, config, execution, data, micro_batch, benchmarks)
        _release_memory()
        self._modules = Modules(config, execution, self._reference)
        self.trainer = self._modules.start(self._state, micro_batch, self._objective)
        self._at_step_0: dict[str, Any] = {}
        if not self._state.resumed:
            self._at_step_0 = expansion.record(taken_over, config, before or {}, self.trainer, data, benchmarks)

        self.meter = Meter(config, self.trainer.chunks, self._reference.planned if self._reference else None)
        self.expert_load = torch.empty(0, 0)  # of the last step
        self.reporter = Reporter(self.folder, self.progress.step) if dist.get_rank() == 0 else None
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        self.batches = Prefetcher(stream_of(data, config, self.progress.data), config.train.global_batch, rank, ranks)
        self._began = time.monotonic() - self.progress.seconds
        self.writer = CheckpointWriter(self.folder, data.tokenizer, config.checkpoint)
        self._callbacks = Callbacks()

    def _state_from(self, source: StoredModel | None) -> InitialState:
        is_reference = self._reference is not None and self._reference.planned.is_the_base
        config, shifts = self.config, {}
        if source and not source.is_of(config) and not self._reference:  # a reference would not have those rows
            shifts = world.on_first_rank(lambda: distinguishing_shifts(config, source, self.data))
        rows = new_rows(config, source, self.data.tokenizer)
        return InitialState(config, self.execution, source, is_reference=is_reference, new_rows=rows, shifts=shifts)

    def _first_progress(self, source: StoredModel | None, base: str | None) -> Progress:
        progress = source.checkpoint.manifest.progress if source and source.checkpoint else Progress()
        if not self._state.resumed:
            lineage = world.on_first_rank(lambda: asdict(lineage_of(source)))
            progress = replace(progress.at_new_stage(), lineage=lineage)
            if self._reference:
                self._reference.check_added_tokens(self.data.tokenizer, lineage["vocabulary"])
        elif changes := changed_training(self._state.resumed.config, self.config):
            progress = replace(progress, changes=[*progress.changes, f"after step {progress.step}, {listed(changes)}"])
        reference = self._reference.verified_fingerprint() if self._reference else progress.reference
        require(
            progress.reference in (None, reference),
            f"{self._reference} has other weights than when {self.folder} began. Name the earlier model, "
            "or choose a new run.dir.",
        )
        text = [corpus.fingerprint for corpus in self.data.corpora]
        return with_reading(replace(progress, base=base or progress.base, text=text, reference=reference), self.config)

    def run(self, stop: StopRequest, later_steps: float = 0) -> bool:
        """Returns whether the stage is finished. If it is not, it was asked to stop and has saved."""
        stop.defer_interrupts()
        with causes_raised(), self.meter.timers.timing_waits(), ExitStack() as closing:
            closing.push(lambda kind, error, trace: self._end_callbacks(error))
            closing.callback(self.writer.close)
            closing.callback(self.batches.close)
            self._train(stop, later_steps)
        return self.progress.step == self.config.steps

    def _end_callbacks(self, error: BaseException | None) -> None:
        """Ranks that all get here wait for each other, so that they leave together however long a hook takes."""
        end = partial(self._callbacks.end, failed=error is not None)
        if error is None or isinstance(error, CannotGoOn | guard.Diverged):
            between_steps(end)
        else:
            end()

    def _train(self, stop: StopRequest, later_steps: float) -> None:
        def announce(step: int) -> None:
            self._callbacks.after_save(self.folder / checkpoint_name(step))

        config, saver = self.config, Saver(self.config, self.progress.step, self.writer, self._save, announce)
        running = RunningStage(config, self.folder, self.progress.step, self.trainer.chunks, stop, later_steps)
        try:
            save_frozen(self._state, self.trainer.chunks, self.writer)
            between_steps(lambda: self._callbacks.start(self._plugins.callbacks(config), running))
            if config.steps == 0:
                saver.after_step(self.progress, stop)
            for step in range(self.progress.step + 1, config.steps + 1):
                if Trainable.of(config, step) != self._state.trainable:
                    self._resume_in_place(saver)
                self._step_and_report(step, stop)
                with self.meter.timers.phase(Phase.SAVE):
                    is_leaving = saver.after_step(self.progress, stop, self._benchmarks.is_due(step + 1))
                if is_leaving:
                    return self.meter.log_last_save()
        except CannotGoOn as reason:
            try:
                if saver.is_behind(self.progress):
                    log.info("The run must stop: saving step %d.", self.progress.step)
                    self._save_state()
                self.writer.wait()
            except UserError as error:
                raise UserError(f"{reason} The last save failed too. {error}") from error
            raise
        except BaseException as error:
            is_out_of_memory = isinstance(error, RuntimeError) and speed.is_out_of_memory(error)
            if is_out_of_memory:
                traceback.clear_frames(error.__traceback__)  # they hold the step's activations
            if is_out_of_memory or dist.get_world_size() == 1:
                self._save_what_is_intact(saver)
            raise

    def _save_what_is_intact(self, saver: Saver) -> None:
        """Other ranks would wait in a collective of the step, and take no part in a new save."""
        self.writer.wait()
        if dist.get_world_size() == 1 and self.trainer.is_in_passes and saver.is_behind(self.progress):
            log.info("The run must stop: saving step %d.", self.progress.step)
            self._save()
            self.writer.wait()

    def _resume_in_place(self, saver: Saver) -> None:
        """When other weights train, ranks own other shards. So the stage starts again from its own checkpoint."""
        config, step = self.config, self.progress.step
        with self.meter.timers.phase(Phase.SAVE):
            saver.save_now(self.progress)
        log.info("%s: %s thaws after step %d.", config.stage.name, ", ".join(config.optim.frozen), step)
        self.trainer.optimizer.release()
        self._state = self._state_from(open_checkpoint(self.folder / checkpoint_name(step)))
        self.trainer = self._modules.start(self._state, self.trainer.micro_batch, self._objective)
        save_frozen(self._state, self.trainer.chunks, self.writer)

    def _step_and_report(self, step: int, stop: StopRequest) -> None:
        config, detail, failures = self.config, None, list[BaseException]()
        with self._callbacks.during_step(step):
            line = self._train_step(step) | (self._at_step_0 if step == 1 else {})
        every = config.train.valid_every  # counted over the schedule, so a chain is validated where its baseline is
        if step == config.steps or (every and (config.schedule_offset + step) % every == 0):
            with self._measuring(line, "validation_time", failures):
                validation = validate(self.trainer.chunks, self.data, self.trainer.micro_batch)
                detail = validation.detail
                line |= validation.metrics
                line |= validate_objective(self.trainer, self.data)
        if self._benchmarks.is_due(step) and not failures:
            with self._measuring(line, "eval_time", failures):
                line |= self._benchmarks.score(self.trainer.chunks, step, stop.arrived)

        def record(line: dict[str, Any]) -> None:
            if self.reporter:
                if detail:
                    self.reporter.record_validation(step, detail)
                self.reporter.record(line)

        def report() -> None:
            if failures:
                record(line)
                raise failures[0]
            self._callbacks.after_step(line, record)

        if symptom := guard.divergence(config, self.progress, line.get("valid_loss", 0.0)):
            with suppress(CannotGoOn):  # it would save the diverged state
                between_steps(report)
            self.writer.wait()
            world.on_first_rank(lambda: guard.record_divergence(config, self.progress, symptom))
            raise guard.diverged(config, self.progress, symptom)
        between_steps(report)

    @contextmanager
    def _measuring(self, line: dict[str, Any], key: str, failures: list[BaseException]) -> Iterator[None]:
        """Times the block. A lone rank keeps its error for later, when it can save."""
        started = time.perf_counter()
        try:
            with self.meter.timers.phase(Phase.VALIDATION):
                yield
        except BaseException as error:
            if dist.get_world_size() > 1:  # the others wait in a collective, and would take no part in a save
                raise
            failures.append(error)
        line[key] = time.perf_counter() - started

    def _take_batch(self, step: int) -> Taken:
        self._callbacks.raise_deferred()
        return self.batches.take(is_last=step == self.config.steps)

    def _train_step(self, step: int) -> dict[str, Any]:
        config, before, started = self.config, self.progress, time.perf_counter()
        with self.meter.timers.phase(Phase.DATA):
            samples, position = between_steps(partial(self._take_batch, step))
        lr = learning_rate(config, step)
        result = self.trainer.step(samples, lr, guard.largest_norm(config, before), self.meter.timers.phase)
        cost = self.meter.measure(samples, self._state.trainable, started)
        after = replace(
            before,
            step=step,
            tokens=before.tokens + config.step_tokens,
            total_tokens=before.total_tokens + config.step_tokens,
            total_flops=before.total_flops + cost["flops"],
            data=position,
        )
        self.progress, self.expert_load = guard.judge(config, after, result), result.expert_load
        counts = {name: getattr(after, name) for name in ("step", "tokens", "total_tokens", "total_flops")}
        return counts | step_metrics(result, lr) | cost

    def _save(self) -> None:
        between_steps(self._sync_reports)
        self._save_state()

    def _sync_reports(self) -> None:
        if self.reporter:
            self.reporter.sync()
            if self.expert_load.numel():
                self.reporter.record_expert_load(self.progress.step, expert_shares(self.expert_load).tolist())

    def _save_state(self) -> None:
        steps = self.trainer.optimizer.steps
        progress = replace(self.progress, optimizer_steps=steps.taken, missed_steps=dict(+Counter(steps.missed)))
        progress = replace(progress, seconds=time.monotonic() - self._began)
        frozen, float32 = self._state.trainable.frozen_counters, self.execution.float32
        manifest = Manifest(self.config, self.execution.precision, progress, float32=sorted(float32), frozen=frozen)
        slices = owned_slices(self.trainer.chunks, self.trainer.optimizer)
        # A copy of offloaded state would double the host's memory.
        self.writer.save(slices, manifest, in_background=not self.config.optim.offload)
