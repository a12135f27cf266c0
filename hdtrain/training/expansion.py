"""The validation loss and the benchmarks of a model before and after a stage takes it over."""

import json
import logging
from functools import partial

from hdtrain.checkpoint.manifest import stage_folder
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import StageData
from hdtrain.data.old_tokens import in_old_tokens
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.files import write_whole
from hdtrain.method.growth import noisy_streams
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from hdtrain.stored import StoredModel
from hdtrain.training.benchmarks import Benchmarks
from hdtrain.training.callbacks import SCORE, Metrics, describe_scores
from hdtrain.training.changes import report_new_function
from hdtrain.training.validation import describe, validate, validate_objective

log = logging.getLogger(__name__)


def measure_before(
    source: StoredModel, config: Config, execution: Execution, data: StageData, micro_batch: int, benchmarks: Benchmarks
) -> Metrics:
    """Empty without validation text and eval.tasks."""
    report_new_function(source, config)
    old, new = source.streams, config.stage.streams
    if config.train.table_noise and new > old and not noisy_streams(old, new, config.model.tied_head):
        log.warning(
            "train.table_noise has no embedding table to act on at n=%d: one is the head, one the final stream's.", new
        )
    if not (data.validation or data.validation_sets or config.eval.tasks):
        return {}
    # A checkpoint's own weights repeat its last validation, unless adapters must first be merged into them.
    is_as_trained = source.checkpoint and not source.checkpoint.manifest.config.lora.rank
    weights = source.weights if is_as_trained else source.weights_for(execution.dtype)
    chunks = build_chunks(source.plan, execution, config.data.seq_len, weights)
    scores, respell = benchmarks.score_source(chunks, source), None
    if data.tokenizer and source.tokenizer and data.tokenizer.size > source.tokenizer.size:
        respell = partial(in_old_tokens, new=data.tokenizer, old=source.tokenizer, rows=source.model.vocab)
    return validate(chunks, data, micro_batch, respell).metrics | scores


def record(
    source: StoredModel | None,
    config: Config,
    before: Metrics,
    trainer: Trainer,
    data: StageData,
    benchmarks: Benchmarks,
) -> Metrics:
    """Measures the stage's own model. Returns the scores before and after, as keys for the line of step 1."""
    scores, new = benchmarks.score(trainer.chunks, step=0), config.stage.streams
    if source and any(key.startswith("valid_") for key in before):
        after = validate(trainer.chunks, data, trainer.micro_batch).metrics | validate_objective(trainer, data) | scores
    else:
        before, after = before if source else scores, scores
    old = source.streams if source else new
    event = f"expansion from n={old} to n={new}" if new > old else f"taking the model over at n={new}"
    for when, result in ((f"before {event}", before), (f"after {event}", after)) if source else [("at step 0", after)]:
        for name, text in (("validation loss", describe(result)), ("benchmarks", describe_scores(result))):
            if text:
                log.info("%s: %s %s: %s", config.stage.name, name, when, text)
    if before or after:
        text = json.dumps({"from_streams": old, "before": before, "after": after})
        world.on_first_rank(lambda: write_whole(stage_folder(config) / "expansion.json", text + "\n"))
    of_source = {f"step0/{key}": value for key, value in before.items() if key.startswith(SCORE)}
    return of_source | {f"step0/after/{key}": value for key, value in scores.items()}
