"""A corpus that is prepared in shards: PREFIX.shards, with a manifest and an indexed prefix for each shard."""

import json
import os
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from hdtrain.data.indexed.writer import HEADER, OUTPUT_SUFFIXES, Metadata, durable
from hdtrain.digests import digest
from hdtrain.errors import UserError, require

SHARDS_SUFFIX, MANIFEST = ".shards", "shards.json"
MANIFEST_VERSION = 1
MOST_RANGES, LONGEST_COMMAND = 20, 2000  # in a message


class UnfinishedShards(UserError):
    """Unlike text that is not there yet, this also stops a plan."""


def shares(sizes: Sequence[int], count: int) -> list[slice]:
    """`count` runs of files, none empty, each as near as may be to an equal part of what is left."""
    ends, bounds = [0, *accumulate(max(size, 1) for size in sizes)], [0]
    for left in range(count, 0, -1):
        start = bounds[-1]
        target = ends[start] + (ends[-1] - ends[start]) // left
        end = bisect_left(ends, target)
        end -= ends[end] - target > target - ends[end - 1]
        bounds.append(min(max(end, start + 1), len(sizes) - left + 1))
    return list(map(slice, bounds, bounds[1:]))


def ranges(numbers: Sequence[int]) -> list[str]:
    """Such as 0-3 and 7."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


def shards_named(numbers: Sequence[int]) -> str:
    runs = ranges(numbers)
    more = f"… ({len(numbers):,} in all)" * (len(runs) > MOST_RANGES)
    return f"shard{'s' * (len(numbers) > 1)} {', '.join(runs[:MOST_RANGES])}{more}"


def is_shard_folder(path: Path) -> bool:
    return path.suffix == SHARDS_SUFFIX and (path / MANIFEST).is_file()


@dataclass(frozen=True)
class ShardSet:
    """Each shard's .meta names the recipe that made it. One of another recipe counts as unfinished."""

    prefix: str
    count: int
    recipe: dict[str, Any]  # all else that decides the tokens
    command: str  # that makes a shard, once --shard is added
    work_dir: str  # of that command

    @classmethod
    def read(cls, prefix: str) -> "ShardSet | None":
        path = Path(prefix + SHARDS_SUFFIX, MANIFEST)
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
            version = values.pop("format")
            require(version <= MANIFEST_VERSION, f"{path} has format {version}, which needs a newer hdtrain.")
            return cls(prefix, **values)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Delete it, and repeat the command that made the shards.") from error

    @property
    def folder(self) -> Path:
        return Path(self.prefix + SHARDS_SUFFIX)

    def shard_prefix(self, index: int) -> str:
        return f"{self.prefix}{SHARDS_SUFFIX}/{index:05}"

    def label(self, index: int) -> dict[str, Any]:
        return {"index": index, "count": self.count, "recipe": digest(self.recipe)}

    def differences(self, other: "ShardSet") -> list[str]:
        changed = [name for name, value in self.recipe.items() if other.recipe.get(name) != value]
        return changed + [f"number of shards ({other.count}, now {self.count})"] * (other.count != self.count)

    def write(self) -> None:
        """Many shards may do so at once, on nodes that share no locks."""
        earlier = self.read(self.prefix)
        if earlier == self:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        values = {name: value for name, value in asdict(self).items() if name != "prefix"}
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        with durable(partial) as file:
            file.write(json.dumps({"format": MANIFEST_VERSION, **values}, indent=1).encode() + b"\n")
        partial.replace(self.folder / MANIFEST)
        for index in range(self.count, earlier.count if earlier else 0):
            for suffix in OUTPUT_SUFFIXES:
                Path(self.shard_prefix(index) + suffix).unlink(missing_ok=True)

    def _published(self, index: int) -> Metadata | None:
        """Of a shard whose files are all there, at their full length."""
        prefix = self.shard_prefix(index)
        try:
            metadata, sizes = Metadata.read(prefix), [os.path.getsize(prefix + suffix) for suffix in (".bin", ".idx")]
        except (UserError, FileNotFoundError):
            return None
        if metadata is None or sizes[0] not in (2 * metadata.tokens, 4 * metadata.tokens):
            return None
        return metadata if sizes[1] == HEADER.size + 20 * metadata.documents + 8 else None

    def finished(self, index: int) -> Metadata | None:
        metadata = self._published(index)
        return metadata if metadata and self.label(index).items() <= metadata.shard.items() else None

    def unfinished(self) -> list[int]:
        return [index for index in range(self.count) if not self.finished(index)]

    def whole(self) -> list[Metadata]:
        """That of each shard. Fails unless all are finished."""
        found = [metadata for index in range(self.count) if (metadata := self.finished(index))]
        if len(found) == self.count:
            return found
        lacking = self.unfinished()
        stale = [index for index in lacking if self._published(index)]
        kinds = {"missing or unfinished": sorted({*lacking} - {*stale}), "made from other inputs or options": stale}
        problems = "; ".join(f"{kind}: {shards_named(numbers)}" for kind, numbers in kinds.items() if numbers)
        is_short = len(self.command) < LONGEST_COMMAND  # a shell may have expanded a glob
        command = self.command if is_short else f"the command in {self.folder / MANIFEST}, with"
        raise UnfinishedShards(
            f"{self.prefix} lacks {len(lacking):,} of its {self.count:,} shards ({problems}). "
            f"If no job is making them, run this in {self.work_dir}{' for each' * (len(lacking) > 1)}, or with "
            f"--submit {self.count} in the place of --shard: {command} --shard {lacking[0]}/{self.count}"
        )
