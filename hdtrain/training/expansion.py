"""The validation loss of a model before and after a stage takes it over, on the same text."""

import json
import logging

from hdtrain.checkpoint.manifest import stage_folder
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import StageData
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.files import write_whole
from hdtrain.method.growth import noisy_streams
from hdtrain.step.pipeline import build_chunks
from hdtrain.stored import StoredModel
from hdtrain.training.callbacks import Metrics
from hdtrain.training.changes import report_new_function
from hdtrain.training.validation import describe, validate

log = logging.getLogger(__name__)


def measure_before(
    source: StoredModel, config: Config, execution: Execution, data: StageData, micro_batch: int
) -> Metrics:
    """Empty without validation text."""
    report_new_function(source, config)
    old, new = source.streams, config.stage.streams
    if config.train.table_noise and new > old and not noisy_streams(old, new, config.model.tied_head):
        log.warning(
            "train.table_noise has no embedding table to act on at n=%d: one is the head, one the final stream's.", new
        )
    if not (data.validation or data.validation_sets):
        return {}
    # A checkpoint's own weights repeat its last validation, unless adapters must first be merged into them.
    is_as_trained = source.checkpoint and not source.checkpoint.manifest.config.lora.rank
    weights = source.weights if is_as_trained else source.weights_for(execution.dtype)
    return validate(build_chunks(source.plan, execution, config.data.seq_len, weights), data, micro_batch).metrics


def record(source: StoredModel, config: Config, before: Metrics, after: Metrics) -> None:
    old, new = source.streams, config.stage.streams
    event = f"expansion from n={old} to n={new}" if new > old else f"taking the model over at n={new}"
    for when, result in (("before", before), ("after", after)):
        log.info("%s: validation loss %s %s: %s", config.stage.name, when, event, describe(result))
    text = json.dumps({"from_streams": old, "before": before, "after": after})
    world.on_first_rank(lambda: write_whole(stage_folder(config) / "expansion.json", text + "\n"))
