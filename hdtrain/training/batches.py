"""The batches of a stage: what rollbacks leave out of them, and the record by which any can be read again."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from hdtrain.checkpoint.manifest import Progress, stage_folder
from hdtrain.checkpoint.rollbacks import left_out, read_rollbacks, skips
from hdtrain.config.convert import from_dict
from hdtrain.config.data import DataConfig
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.data.loader.gaps import WithGaps, passed
from hdtrain.data.loader.stage import StageData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """How a stage read its data after `step`, until a resume changed that. `Progress.readings` holds them."""

    step: int
    position: dict[str, Any]
    text: list[str] | None  # as in Progress
    data: dict[str, Any]  # this and the rest are the keys
    custom: dict[str, Any]
    global_batch: int
    seed: int

    @classmethod
    def of(cls, config: Config, progress: Progress) -> "Reading":
        data, custom = asdict(redacted(config.data, "data")), redacted(config.custom, "custom")
        train, custom = config.train, custom if config.data.source else {}
        return cls(progress.step, progress.data, progress.text, data, custom, train.global_batch, train.seed)

    def applied(self, config: Config) -> Config:
        """`config` with these keys. Where it has the same, it keeps its own, which have their secrets."""
        own = Reading.of(config, Progress())
        data = config.data if own.data == self.data else from_dict(DataConfig, self.data)
        data = replace(data, train=config.data.train if own.data["train"] == self.data["train"] else data.train)
        return replace(
            config,
            data=replace(data, cache_dir=config.data.cache_dir),
            custom=config.custom if own.custom == self.custom else self.custom,
            train=replace(config.train, global_batch=self.global_batch, seed=self.seed),
        )


def reading_at(progress: Progress, step: int) -> Reading | None:
    """That of a step up to `progress.step`, unless a release up to 8af08a6 took it."""
    return next((Reading(**each) for each in reversed(progress.readings) if each["step"] < step), None)


def with_reading(progress: Progress, config: Config) -> Progress:
    """For a stage that starts or resumes at `progress`."""
    new, last = Reading.of(config, progress), reading_at(progress, progress.step + 1)
    is_same = last is not None and replace(last, step=new.step, position=new.position) == new
    readings = progress.readings if is_same else [*progress.readings, asdict(new)]
    record = read_rollbacks(stage_folder(config).parent)
    for each in skips(record, config):
        if each.start >= passed(progress.data):
            log.info("%s: since a rollback, the run leaves out %s.", config.stage.name, each.skipped)
    return replace(progress, readings=readings, rollbacks=record[-1].number if record else 0)


def stream_of(data: StageData, config: Config, position: dict[str, Any]) -> WithGaps:
    return WithGaps(data.blend(position), left_out(skips(read_rollbacks(stage_folder(config).parent), config)))
