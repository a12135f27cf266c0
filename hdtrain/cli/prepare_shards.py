"""`hdtrain prepare` with --shard or --submit: the set of shards that a command means, and its job arrays."""

import argparse
import logging
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from hdtrain.cli.submit import print_scripts
from hdtrain.cluster import array, slurm
from hdtrain.config.cluster import ClusterConfig
from hdtrain.data.indexed.cache import READER_VERSION
from hdtrain.data.indexed.sharded_corpus import joined
from hdtrain.data.indexed.shards import ShardSet, shards_named
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.digests import digest
from hdtrain.errors import require, without_secrets
from hdtrain.files import stamp

log = logging.getLogger(__name__)


def _arguments(options: argparse.Namespace) -> list[str]:
    """What all shards share. A task never has --overwrite, so it cannot undo the others' work."""
    values = {"tokenizer": options.tokenizer, "output": options.output, "text-field": options.text_field}
    flags = {"--skip-bad-records": options.skip_bad_records, "--keep-doubtful": options.keep_doubtful}
    return [*options.inputs, *(f"--{name}={value}" for name, value in values.items()), *filter(flags.get, flags)]


def _version(file: Path) -> list[object]:
    """Without its folder and its ctime, which differ where a machine has a copy, or mounts it elsewhere."""
    return [file.name, *stamp(file)[1:3]]


def shard_set(
    options: argparse.Namespace, prefix: str, count: int, files: Sequence[Path], tokenizer: Tokenizer
) -> ShardSet:
    """Writes nothing. Fails if other work lies at `prefix`."""
    require(
        count <= len(files),
        f"There are {count:,} shards, but a shard takes whole files, and the inputs have {len(files):,}. "
        "Ask for no more shards than that, or split the files.",
    )
    for path in (prefix + ".idx", prefix + ".bin"):
        require(not os.path.lexists(path), f"{path} is an unsharded corpus. Delete it, or choose another --output.")
    # The flags only decide what is refused: a shard that was made without them is the same with them.
    recipe = {
        "input files (names, sizes or dates)": digest(list(map(_version, files))),
        "tokenizer": tokenizer.fingerprint,
        "--text-field": options.text_field,
        "version of hdtrain's reader": READER_VERSION,
    }
    command = shlex.join(["hdtrain", "prepare", *map(without_secrets, _arguments(options))])
    shards, earlier = ShardSet(prefix, count, recipe, command, str(Path.cwd())), ShardSet.read(prefix)
    if earlier and (changed := shards.differences(earlier)):
        require(
            options.overwrite or not any(map(earlier.finished, range(earlier.count))),
            f"{shards.folder} has finished shards, and since then there is a change in: {'; '.join(changed)}. "
            "Put that back, or choose another --output, or add --overwrite and make all shards again.",
        )
    return shards


def submit(options: argparse.Namespace, shards: ShardSet, cluster: ClusterConfig) -> None:
    digits = array.MOST_DIGITS if options.dry_run else array.task_digits()
    # Before the files are looked at, or a task that ends in between would be seen by neither.
    queued = {} if options.dry_run else array.queued_shards(shards, digits)
    earlier = ShardSet.read(shards.prefix)
    require(
        not queued or (earlier and not shards.differences(earlier)),
        f"Jobs in the queue are making {shards.folder} in another way. "
        f"First run: scancel {' '.join(map(str, sorted(set(queued.values()))))}",
    )
    unfinished = shards.unfinished()
    arguments = [*_arguments(options), f"--workers={options.workers or cluster.cpus_per_rank}"]
    wanted = [index for index in unfinished if index not in queued]
    arrays = array.make_arrays(cluster, shards, arguments, wanted, digits)
    if not options.dry_run:
        shards.write()
    if not unfinished:
        whole = joined(shards.whole())
        require(whole.tokens, f"{shards.prefix} holds no text{whole.losses()}.")
        log.info("Every shard is finished: %s. Train with data.train=%s", whole.summary(), shards.prefix)
    elif options.dry_run:
        print_scripts(each.script for each in arrays)
    else:
        for each in arrays:
            print(f"{slurm.submit_alone(each)}\t{each.stage}\t{each.folder}", flush=True)
        log.info(
            "Queued %s. Of %s in all, finished: %s; queued earlier: %s. Each has a log in %s/slurm.",
            shards_named(wanted) if wanted else "nothing",
            *(
                f"{number:,}"
                for number in (shards.count, shards.count - len(unfinished), len(unfinished) - len(wanted))
            ),
            shards.folder,
        )
        log.info(
            "When the jobs have ended, repeat this command: it queues what has failed, or says that all is finished. "
            "Then train with data.train=%s",
            shards.prefix,
        )
