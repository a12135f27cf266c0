"""Finding the batch of any step: as the run read it, up to its newest checkpoint, and then as the command will."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from hdtrain.checkpoint.manifest import Manifest, stage_folder
from hdtrain.checkpoint.retention import manifests_in
from hdtrain.config.schema import Config
from hdtrain.data.loader.gaps import WithGaps, passed
from hdtrain.data.loader.stage import StageData
from hdtrain.errors import UserError, require
from hdtrain.run.chain import Chain
from hdtrain.run.resume_plan import make_resume_plan
from hdtrain.stored import StoredModel, open_model
from hdtrain.training.batches import Reading, reading_at, stream_of
from hdtrain.training.data_loading import stage_data


@dataclass(frozen=True)
class StepBatch:
    config: Config
    data: StageData
    stream: WithGaps  # just before the batch
    is_past: bool


def find_batch(chain: Chain, step: int) -> StepBatch:
    """Of the chain's last stage. It reads no token of the batches on the way."""
    source, target = chain.source, chain.stages[-1]  # read once: the run may be saving
    saved = [each for each in manifests_in(stage_folder(target)).values() if each]
    last = max([target.steps, *(each.progress.step for each in saved)])
    require(1 <= step <= last, f"--step is {step}, but {target.stage.name} has {last:,} steps, counted from 1.")
    if saved and step <= saved[-1].progress.step:
        return _as_trained(chain, source, saved, step)
    make_resume_plan(chain.stages)  # for its refusals
    stages, position, done = chain.stages, {}, 0
    if source and source.checkpoint:
        reached, folders = source.checkpoint.manifest, list(map(stage_folder, stages))
        position = reached.progress.data
        if source.folder.parent in folders:
            at = folders.index(source.folder.parent)
            is_closed = reached.finished and stages[at] is not target
            stages, done = stages[at + is_closed :], 0 if is_closed else reached.progress.step
    for config in (config for config in stages if config.steps):
        stream = stream_of(data := stage_data(config, source), config, position)
        stream.skip(((step - 1 if config is target else config.steps) - done) * config.train.global_batch)
        position, done = stream.position(), 0
    return StepBatch(target, data, stream, is_past=False)


def _as_trained(chain: Chain, source: StoredModel | None, saved: list[Manifest], step: int) -> StepBatch:
    after = next(each for each in saved if each.progress.step >= step)
    before = next((each.progress for each in reversed(saved) if each.progress.step < step), None)
    # A release up to 8af08a6 kept no readings. The next keys that are known hold, if they lead to their position.
    known = reading_at(after.progress, step)
    readings = (Reading(**each) for each in after.progress.readings)
    reading = known or next(readings, Reading.of(after.config, after.progress))
    if before and not (known and known.step > before.step):
        start = replace(reading, step=before.step, position=before.data)
    else:
        start = known or replace(reading, step=0, position=_first_position(chain))

    config = reading.applied(chain.stages[-1])
    data, where = stage_data(config, source), f"Step {step} of {config.stage.name} cannot be shown"
    for corpus in data.corpora:
        was_read = corpus.fingerprint in (reading.text or reading.position["sources"])
        require(was_read, f"{where}, as {corpus.name} has changed since. Put back what it was trained with.")
    require(len(reading.text or data.corpora) == len(data.corpora), f"{where}, as data.train has lost a source since.")

    def stream_after(last: int) -> WithGaps:
        stream = stream_of(data, config, start.position)
        stream.skip((last - start.step) * reading.global_batch)
        return stream

    if not known:
        ends = stream_after(reading.step).position(), reading.position
        require(
            passed(ends[0]) == passed(ends[1]) and ends[0]["sources"] == ends[1]["sources"],
            f"{where}: an earlier release trained it, and no checkpoint is left that says how it read its data.",
        )
    return StepBatch(config, data, stream_after(step - 1), is_past=True)


def _first_position(chain: Chain) -> dict[str, Any]:
    """Where the stage before the last left the data, or else the base."""
    name = str(stage_folder(chain.stages[-2])) if len(chain.stages) > 1 else chain.stages[0].init.checkpoint
    with suppress(UserError):
        if name and (checkpoint := open_model(name).checkpoint):
            return checkpoint.manifest.progress.data
    return {}
