"""Whether a rank has the GPUs that its job asked for."""

import logging
import os

import torch

from hdtrain.config.cluster import ClusterConfig
from hdtrain.errors import require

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
    require(
        not (requests and "SLURM_JOB_ID" in os.environ),
        f"This job asked for GPUs ({', '.join(requests)}), but {problem}. "
        "Run `hdtrain doctor` on the node. To train on CPUs, set cluster.gpus_per_node=0.",
    )
    if os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        requests.append(f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']}")
    if requests:
        log.warning("Training on the CPU in spite of %s, as %s.", requests[0], problem)
