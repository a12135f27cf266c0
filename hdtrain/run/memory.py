"""What a run says when memory is short."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from hdtrain import attempt
from hdtrain.config.schema import Config
from hdtrain.distributed import speed, world
from hdtrain.distributed.speed import free_host_memory
from hdtrain.errors import UserError
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.planner.remedies import LORA, OFFLOAD, ONE_SEQUENCE, RECOMPUTE, RECOMPUTE_ALL, open_changes

log = logging.getLogger(__name__)


@contextmanager
def out_of_memory_explained(config: Config, newest_checkpoint: Callable[[], Path | None]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not speed.is_out_of_memory(error):
            raise
        raise attempt.blamed(UserError(_explanation(config, error, newest_checkpoint())), "memory") from None


def _explanation(config: Config, error: RuntimeError, newest: Path | None) -> str:
    cause = ". ".join(str(error).strip().splitlines()[0].split(". ")[:3]).removesuffix(".") if str(error) else ""
    changes = [ONE_SEQUENCE] * (config.train.micro_batch != 1)
    changes += open_changes(config, (RECOMPUTE, RECOMPUTE_ALL, OFFLOAD, LORA))
    remedies = [f"{change.override}, which {change.effect}" for change in changes]
    remedies += [f"a data.seq_len below {config.data.seq_len}", "more GPUs"]
    kept = f"Its checkpoints are intact, and it goes on from {newest}." if newest else "It has no checkpoint yet."
    return (
        f"{config.stage.name} ran out of GPU memory on rank {dist.get_rank()} ({cause}). {kept} These need less:\n"
        + "".join(f"  {remedy}\n" for remedy in remedies)
        + f"`hdtrain plan` with the same overrides, --gpus {dist.get_world_size()} and --gpu NAME says which would fit."
    )


def warn_of_host_memory(config: Config) -> None:
    """The kernel would end the run with no word of why."""
    if not config.optim.offload or world.device().type != "cuda":
        return
    hardware = Hardware(node_gpus=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    needed = Estimator(config, hardware, [config.data.seq_len]).estimate(config, dist.get_world_size()).host_memory
    if needed > (free := free_host_memory()):
        log.warning(
            "%s: optim.offload needs about %.0f GiB of this machine's memory, and %.0f GiB are free. If the run is "
            "killed, give it more, or train fewer weights, as with lora.rank=16.",
            *(config.stage.name, needed / GIB, free / GIB),
        )
