"""The Slurm job arrays that prepare the shards of a corpus."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from hdtrain.cluster import slurm
from hdtrain.cluster.checks import check_cluster
from hdtrain.cluster.container import container_prefix
from hdtrain.cluster.job import Job, resource_options, run_tag, shell_word
from hdtrain.config.cluster import ClusterConfig
from hdtrain.config.compose import compose
from hdtrain.config.overrides import key_of
from hdtrain.data.indexed.shards import ShardSet, ranges
from hdtrain.errors import require

CPUS = 4  # of a task, by default
MOST_DIGITS = 3  # of a task's number: Slurm's default allows that


@dataclass(frozen=True)
class Array(Job):
    """Its stage is `prepare` and the first digits of its shards. A task's number has the others, also in its log."""

    digits: int = MOST_DIGITS

    @property
    def sbatch_options(self) -> list[str]:
        log = f"{str(self.folder).replace('%', '%%')}/{self.stage.removeprefix('prepare')}%{self.digits}a.log"
        return [*(option for option in super().sbatch_options if not option.startswith("--output=")), f"--output={log}"]


def task_cluster(overrides: Sequence[str], config_dir: Path | None, workers: int | None) -> ClusterConfig:
    """A cluster's file describes the nodes for training. So a task gets GPUs and memory only by the command line."""
    cluster, typed = compose(overrides, config_dir=config_dir).cluster, set(map(key_of, overrides))
    for key in (f"cluster.{name}" for name in ("nodes", "ranks_per_node", "stop_seconds", "retries")):
        require(key not in typed, f"A shard is one process, which runs once from start to end. Take out {key}.")
    cpus = cluster.cpus_per_rank if "cluster.cpus_per_rank" in typed else workers or cluster.cpus_per_rank
    cluster = replace(
        cluster,
        ranks_per_node=1,
        gpus_per_node=cluster.gpus_per_node if "cluster.gpus_per_node" in typed else 0,
        memory=cluster.memory if "cluster.memory" in typed else None,
        cpus_per_rank=cpus or CPUS,
        stop_seconds=0,
    )
    check_cluster(cluster)
    return cluster


def task_digits() -> int:
    """The most that this cluster allows."""
    limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", slurm.configuration())
    most = min([10**MOST_DIGITS, *map(int, limits)])
    require(most >= 10, f"This Slurm allows job arrays of {most} tasks. Run each shard with --shard I/N.")
    return len(str(most)) - 1


def queued_shards(shards: ShardSet, digits: int) -> dict[int, int]:
    """The array of each shard that waits, runs or is ending."""
    tag, queued = run_tag(shards.folder.resolve()), {}
    for number, task, name in slurm.queued_tasks():
        if found := re.fullmatch(rf"prepare(\d+)\..*{re.escape(tag)}", name):
            queued[int(found[1]) * 10**digits + task] = number
    return queued


def make_arrays(
    cluster: ClusterConfig, shards: ShardSet, arguments: Sequence[str], wanted: Collection[int], digits: int
) -> list[Array]:
    """They run `hdtrain prepare` with `arguments`, for each `wanted` shard."""
    folder, size = shards.folder.resolve(), 10**digits
    require("\\" not in str(folder), f"Slurm cannot number the logs in {folder}. Choose a path with no backslash.")
    container = container_prefix(cluster, Path.cwd(), [folder, shards.folder.absolute()])
    python = cluster.python or ("python" if container else sys.executable)
    srun = ["srun", "--export=ALL", f"--cpus-per-task={cluster.cpus_per_rank}", *cluster.srun_options, *container]
    lines = [srun, [python, "-P", "-m", "hdtrain", "prepare"], *([argument] for argument in arguments)]
    command = [" ".join(map(shell_word, words)) for words in lines]
    arrays = []
    for block, indices in groupby(sorted(wanted), lambda index: index // size):
        shard = f'"--shard=$(({block * size} + SLURM_ARRAY_TASK_ID))/{shards.count}"'
        body = ["set -e", f"cd {shell_word(str(Path.cwd()))}", *cluster.setup, " \\\n    ".join([*command, shard]), ""]
        tasks = ",".join(ranges([index % size for index in indices]))
        options = [*resource_options(cluster, {"array": tasks, "ntasks": 1}), *cluster.sbatch_options]
        arrays.append(Array(f"prepare{block:0{5 - digits}}", folder, options, "\n".join(body), digits=digits))
    return arrays
