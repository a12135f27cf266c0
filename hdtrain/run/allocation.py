"""Whether a rank has the GPUs that its job asked for, and the micro-batch and recomputation that suit them."""

import logging
import os
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from hdtrain import attempt
from hdtrain.config.cluster import ClusterConfig
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.errors import UserError
from hdtrain.partition.ranks import micro_batch_size
from hdtrain.partition.reference import ReferencePlan
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.spec.recompute import Recomputation

log = logging.getLogger(__name__)

SLURM_GPUS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")


def check_gpus_found(cluster: ClusterConfig) -> None:
    """A broken driver, a container without the devices or a CPU build of torch would else train on the CPU."""
    if torch.cuda.is_available() or cluster.gpus_per_node == 0:
        return
    cause = "finds no CUDA device" if torch.version.cuda else "was built without CUDA"
    problem = f"torch {torch.__version__} {cause}"
    requests = [f"cluster.gpus_per_node={cluster.gpus_per_node}"] if cluster.gpus_per_node else []
    requests += [f"{name}={os.environ[name]}" for name in SLURM_GPUS if os.environ.get(name)]
    requests = [request for request in requests if request != "SLURM_GPUS_ON_NODE=0"]  # a count; the rest are indices
    if requests and "SLURM_JOB_ID" in os.environ:
        refusal = UserError(
            f"This job asked for GPUs ({', '.join(requests)}), but {problem}. "
            "Run `hdtrain doctor` on the node. To train on CPUs, set cluster.gpus_per_node=0."
        )
        raise attempt.blamed(refusal, "error" if torch.version.cuda else "mistake")
    if os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        requests.append(f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}")
    if requests:
        log.warning("Training on the CPU in spite of %s, as %s.", requests[0], problem)


class Allocation(NamedTuple):
    micro_batch: int
    recomputation: Recomputation


def allocate(config: Config, reference: ReferencePlan | None = None) -> Allocation:
    """Every rank calls this, and gets the same answer. It goes by the GPUs' whole memory, so a resume does too."""
    ranks, device = dist.get_world_size(), world.device()
    if device.type != "cuda":
        return Allocation(micro_batch_size(config, ranks), Recomputation.of_setting(config.train.recompute))
    memory = min(world.together(lambda: torch.cuda.get_device_properties(device).total_memory))
    estimate = Estimator(config, Hardware(memory / GIB), [config.data.seq_len], reference).estimate(config, ranks)
    if estimate.recomputation:
        counts = sorted(Counter(filter(None, estimate.recomputation.levels)).items())
        levels = ", ".join(f"{count} at `{level.name.lower()}`" for level, count in counts)
        log.info(
            "%s: recomputes, for %.1f%% more FLOPs. Layers: %s.", config.stage.name, 100 * estimate.repeated, levels
        )
    return Allocation(estimate.micro_batch, estimate.recomputation)
