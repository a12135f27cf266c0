"""`eval.tasks`, scored with the live model. Rank 0 runs the harness, and all ranks the forward passes."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from torch import nn

from hdtrain.config.schema import Config
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.distributed import world
from hdtrain.errors import UserError
from hdtrain.families.family import DEFAULT_CONTEXT
from hdtrain.inference.likelihood_tasks import Answer, LikelihoodTasks
from hdtrain.step.likelihoods import PackedRequests
from hdtrain.stored import StoredModel, served_context
from hdtrain.torch_state import torch_restored
from hdtrain.training.callbacks import SCORE, Metrics
from hdtrain.training.saver import on_any_rank

log = logging.getLogger(__name__)

MOST_SCORINGS = 20  # in a schedule, unless eval.every is set
MOST_SHARE = 0.05  # of training's FLOPs, likewise

_loaded = cache(LikelihoodTasks)
forget_tasks = _loaded.cache_clear


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        with torch_restored():
            yield
    except Exception as error:  # a task file brings its own templates and code
        cause = error if isinstance(error, UserError) else f"the harness failed with {error!r}."
        raise UserError(f"eval.tasks: {cause}") from error


def _tasks(config: Config) -> LikelihoodTasks:
    keys = config.eval
    return _loaded(tuple(keys.tasks), Path(keys.include_path).expanduser() if keys.include_path else None, keys.limit)


def check_tasks(stages: Sequence[Config]) -> None:
    """It reads them, so one process should call it. They stay in memory until `forget_tasks`."""
    for config in stages:
        if config.eval.tasks:
            with _refusing():
                _tasks(config)


class Benchmarks:
    """Of one stage. Every rank calls each method, and gets the same result: none without eval.tasks."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, micro_batch: int) -> None:
        self._config, self._tokenizer, self._micro_batch = config, tokenizer, micro_batch
        self._packed: dict[tuple[str, int], PackedRequests] = {}
        self._every = config.eval.every
        if config.eval.tasks:
            tokens = self._requests(tokenizer, served_context(config, has_trained=True)).tokens
            if self._every is None:
                part = max(1, math.ceil(config.schedule_steps / MOST_SCORINGS))
                steps = tokens / (3 * config.step_tokens)  # a forward pass is a third of a step
                self._every = part * max(1, math.ceil(steps / MOST_SHARE / part))
            between = f", and every {self._every:,} steps" * (0 < self._every < config.schedule_steps)
            log.info(
                "%s: eval.tasks has %s tokens, scored at its start and end%s.",
                config.stage.name,
                f"{tokens:,}",
                between,
            )

    def is_due(self, step: int) -> bool:
        """Counted over the schedule, so a chain is scored where its baseline is."""
        config, every = self._config, self._every
        is_regular = every and (config.schedule_offset + step) % every == 0
        return bool(config.eval.tasks and (step == config.steps or is_regular))

    def score(self, chunks: Sequence[nn.Module], step: int, must_stop: Callable[[], bool] = lambda: False) -> Metrics:
        """A stop ends a long scoring, but for a stage's last: Slurm would take the delay for a hang."""
        context = served_context(self._config, has_trained=step > 0)
        return self._score(chunks, self._tokenizer, context, lambda: step < self._config.steps and must_stop())

    def score_source(self, chunks: Sequence[nn.Module], source: StoredModel) -> Metrics:
        """With its own tokenizer and context."""
        return self._score(chunks, source.tokenizer or self._tokenizer, source.served.max_length, lambda: False)

    def _score(
        self, chunks: Sequence[nn.Module], tokenizer: Tokenizer | None, context: int | None, stop: Callable[[], bool]
    ) -> Metrics:
        if not self._config.eval.tasks:
            return {}
        if (answers := self._requests(tokenizer, context).likelihoods(chunks, lambda: on_any_rank(stop())[0])) is None:
            log.info("Asked to stop: this step gets no scores.")
            return {}
        return world.on_first_rank(lambda: self._metrics(answers))

    def _requests(self, tokenizer: Tokenizer | None, context: int | None) -> PackedRequests:
        assert tokenizer is not None

        @_refusing()
        def pack() -> PackedRequests:
            windows = _tasks(self._config).windows(tokenizer, key[1])
            return PackedRequests.of(windows, self._config.data.seq_len, self._micro_batch)

        if (key := (tokenizer.fingerprint, context or DEFAULT_CONTEXT)) not in self._packed:
            self._packed[key] = world.on_first_rank(pack).own_share()
        return self._packed[key]

    def _metrics(self, answers: Sequence[Answer]) -> Metrics:
        try:
            with _refusing():
                results = _tasks(self._config).results(answers)
        except UserError as error:
            log.warning("%s Training goes on without these scores.", error)
            return {}
        return {f"{SCORE}{task}/{name}": value for task, values in results.items() for name, value in values.items()}
