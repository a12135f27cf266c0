"""Whether two runs differ in more than their commands ask for: before they train, and by what they stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hdtrain.checkpoint.manifest import newest_manifest, stage_folder
from hdtrain.checkpoint.rollbacks import Rollback, left_out, read_rollbacks, skips
from hdtrain.config.convert import differences
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import cache_folder, stage_sources
from hdtrain.errors import require
from hdtrain.run.migrations import have_one_base_by_its_loss
from hdtrain.run.origin import Origin, recorded_origin
from hdtrain.stored import open_model
from hdtrain.training.monitoring.metrics import whole_lines

_OF_THE_HELD_OUT = ("data.valid", "data.seq_len", "data.text_field", "data.chat", "data.pairs", "data.tokenizer")


def check_same_validation(name: str, config: Config, control: Config) -> None:
    for key in differences(control, config):
        require(
            not key.startswith(_OF_THE_HELD_OUT),
            f"The arm {name} changes {key}, which all arms must share for their losses to be compared.",
        )
    require(
        config.data.valid or config.data.source == control.data.source,
        f"The arm {name} has another data.source, and so other held-out text. Give all arms one data.valid.",
    )
    if not config.data.valid and config.data.train != control.data.train:
        mine, theirs = ([source.label for source in stage_sources(each)[0]] for each in (config, control))
        require(
            mine == theirs,
            f"The arm {name} has other sources in data.train, and so it would hold out other text. "
            "Give all arms one data.valid.",
        )


def check_same_bases(configs: Sequence[Config]) -> None:
    """Runs that have not begun would read init.checkpoint as it is now."""
    origins = [recorded_origin(config) for config in configs]
    for name in {config.init.checkpoint for config, origin in zip(configs, origins, strict=True) if origin is None}:
        if name and (earlier := [each for each in origins if each and each.name == name and each.fingerprint]):
            base = open_model(name, cache_folder(configs[0]))
            today = replace(Origin.of(name, base), fingerprint=base.fingerprint())
            require(
                all(origin.is_same(today) for origin in earlier),
                f"init.checkpoint={name} has changed since this trial's first runs began from it, so the others "
                "would start from another model. Put the earlier one back, or choose a new run.dir.",
            )


def unasked_differences(config: Config, other: Config) -> Iterator[str]:
    """Both runs are finished."""
    mine, theirs = (newest_manifest(stage_folder(each)) for each in (config, other))
    names_one_base = config.init.checkpoint and config.init.checkpoint == other.init.checkpoint
    if names_one_base and not _have_one_base(config, other):
        yield "init.checkpoint was another model when each began"
    if config.data == other.data and mine.progress.data["sources"].keys() != theirs.progress.data["sources"].keys():
        yield "data.train held other text"
    if config.train.precision == other.train.precision and mine.precision != theirs.precision:
        yield f"they trained in {mine.precision} and in {theirs.precision}"
    if mine.progress.changes != theirs.progress.changes:
        changes = ("; ".join(each.progress.changes) or "no change" for each in (mine, theirs))
        yield "their settings changed on the way ({}, against {})".format(*changes)
    if (skipped := _skipped_steps(config)) != (others := _skipped_steps(other)):
        yield f"they skipped {skipped} and {others} bad steps"
    if left_out(own := _skips(config)) != left_out(its := _skips(other)):
        batches = (" and ".join(each.skipped for each in held) or "none" for held in (own, its))
        yield "`hdtrain rollback --skip` left out other batches ({}, against {})".format(*batches)


def _skips(config: Config) -> list[Rollback]:
    return sorted(skips(read_rollbacks(stage_folder(config).parent), config), key=lambda each: each.start)


def _have_one_base(*configs: Config) -> bool:
    first, second = map(recorded_origin, configs)
    if first and second and first.fingerprint and second.fingerprint:
        return first.is_same(second)
    # Up to release 8af08a6, a later stage in the same run.dir replaced the recorded origin with its own.
    mine, theirs = (newest_manifest(stage_folder(config)).progress.base for config in configs)
    return mine == theirs if mine and theirs else have_one_base_by_its_loss(*configs)


def _skipped_steps(config: Config) -> int:
    files = (stage_folder(config).with_name(name) / "metrics.jsonl" for name in config.chain.steps)
    return sum("skipped" in line for file in files if file.is_file() for line in whole_lines(file))
