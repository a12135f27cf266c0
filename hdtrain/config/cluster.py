"""The keys under `cluster`: what `hdtrain submit` asks of Slurm. Training itself reads none of them."""

from dataclasses import dataclass, field

from hdtrain.config.fields import choice, from_zero, verbatim


@dataclass
class ContainerConfig:
    runtime: str = choice("none", "pyxis", "apptainer")
    image: str | None = verbatim()
    mounts: list[str] = field(default_factory=list)  # PATH or SOURCE:TARGET[:ro]
    options: list[str] = field(default_factory=list)  # for `apptainer exec`, or with pyxis for srun


@dataclass
class ClusterConfig:
    nodes: int = 1
    gpus_per_node: int | None = from_zero(None)  # None until a cluster is chosen; 0 trains on CPUs
    gpu_type: str | None = verbatim()
    ranks_per_node: int | None = None  # None is one for each GPU, or one without GPUs
    cpus_per_rank: int | None = None
    memory: str | None = verbatim()  # of each node, such as 500G
    partition: str | None = verbatim()
    account: str | None = verbatim()
    qos: str | None = verbatim()
    time: str | None = verbatim()  # of one attempt: [DAYS-]HH:MM:SS
    stop_seconds: int = 600  # the ranks are asked to save this long before the time limit
    sbatch_options: list[str] = field(default_factory=list)
    srun_options: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # lines of shell, run before the ranks start
    python: str | None = verbatim()  # None is the one that submits, or `python` in a container
    container: ContainerConfig = field(default_factory=ContainerConfig)

    @property
    def node_ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.node_ranks
