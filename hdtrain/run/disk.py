"""Whether the disk can hold the checkpoints that the rest of a chain will keep. Where in doubt, it counts less."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

from hdtrain.checkpoint.manifest import PARTIAL, checkpoint_name, stage_folder
from hdtrain.checkpoint.retention import as_saves, manifests_in
from hdtrain.checkpoint.rollbacks import ASIDE
from hdtrain.config.schema import Config
from hdtrain.distributed.settings import execution_of
from hdtrain.files import size_in_words
from hdtrain.partition.checkpoint_size import DiskUse, chain_peak, checkpoint_size, disk_use
from hdtrain.run.chain import Chain
from hdtrain.run.duration import least_hours
from hdtrain.run.resume_plan import ResumePlan
from hdtrain.training.plugins import BY_KEYS, Plugins


def disk_shortage(
    chain: Chain, resume_plan: ResumePlan, plugins: Plugins = BY_KEYS, *, on_cluster: bool = False
) -> str | None:
    """In words, with the remedy."""
    if not (resume_plan.to_run and chain.stages[-1].checkpoint.check_disk):
        return None
    before = source.checkpoint.manifest.config if (source := chain.source) and source.checkpoint else None
    by_disk = defaultdict[int, list[tuple[Config, int, DiskUse]]](list)  # a stage's folder may be a link to another
    for config in resume_plan.to_run:
        folder, width = stage_folder(config), _width(config, on_cluster)
        saves = as_saves(manifests_in(folder), config.checkpoint)
        present = {save: _own_bytes(folder / checkpoint_name(save.step)) for save in saves}
        hours = least_hours(config, plugins, on_cluster=on_cluster) if config.steps else 0
        use = disk_use(config, width, hours, before, present)
        by_disk[_nearest(folder).stat().st_dev].append((config, width, use))
        before = config
    return next(filter(None, map(_shortage, by_disk.values())), None)


def _shortage(stages: list[tuple[Config, int, DiskUse]]) -> str | None:
    folder, (last, width, _) = stage_folder(stages[0][0]), stages[-1]
    try:
        total, _, free = shutil.disk_usage(_nearest(folder))
    except OSError:
        return None
    # The first save removes what a killed one left.
    need = chain_peak(use for _, _, use in stages) - _own_bytes(folder / PARTIAL)
    if need <= free or not total:  # some file systems report no size
        return None
    kept = ", ".join(f"{use.checkpoints:,} of {config.stage.name}" for config, _, use in stages)
    aside = "".join(f", such as by deleting {path}" for path in sorted(folder.parent.glob(f"*/{ASIDE}*"))[:1])
    room, lack, one = map(size_in_words, (free, need, checkpoint_size(last, width).total))
    return (
        f"The disk of {folder.parent} has {room} free, but the checkpoints need {lack} more, with the one being "
        f"written. One of {last.stage.name} takes {one}, and the run keeps {kept}. Make room{aside}, choose another "
        "run.dir, or keep fewer with checkpoint.keep, checkpoint.keep_hours and the milestones. If there will be room "
        "in time, set checkpoint.check_disk=false."
    )


def _width(config: Config, on_cluster: bool) -> int:
    if not on_cluster:
        return execution_of(config).dtype.itemsize
    is_half = config.cluster.gpus_per_node or config.train.precision in ("bf16", "fp8")
    return 2 if is_half else 4


def _own_bytes(folder: Path) -> int:
    """What removing it frees: not the files that have another link."""
    files = (os.lstat(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names)
    try:
        return sum(file.st_size for file in files if file.st_nlink <= 1)
    except FileNotFoundError:  # a running job has pruned it
        return 0


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
