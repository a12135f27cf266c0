"""The keys under `cluster`: what `hdtrain submit` asks of Slurm. Training itself reads only gpus_per_node."""

from dataclasses import dataclass, field

from hdtrain.config.fields import FREE_TEXT, SECRET, choice, from_zero, verbatim

STOP_FILE = "HDTRAIN_STOP_FILE"  # names the file that asks a run to save and stop


@dataclass
class ContainerConfig:
    runtime: str = choice("none", "pyxis", "apptainer")  # what starts the container
    image: str | None = verbatim(may_be_url=True)  # its path or name
    mounts: list[str] = field(default_factory=list, metadata=FREE_TEXT)  # PATH or SOURCE:TARGET[:ro]
    options: list[str] = field(default_factory=list, metadata=SECRET)  # for `apptainer exec`, or with pyxis for srun


@dataclass
class ClusterConfig:
    nodes: int = 1  # for each job
    gpus_per_node: int | None = from_zero(None)  # None until a cluster is chosen; 0 trains on CPUs
    gpu_type: str | None = verbatim()  # for --gres
    ranks_per_node: int | None = None  # None is one for each GPU, or one without GPUs
    cpus_per_rank: int | None = None  # None is Slurm's default
    memory: str | None = verbatim()  # of each node, such as 500G
    partition: str | None = verbatim()  # Slurm's
    account: str | None = verbatim()  # Slurm's
    qos: str | None = verbatim()  # Slurm's
    time: str | None = verbatim()  # of one attempt: [DAYS-]HH:MM:SS
    stop_seconds: int = 600  # the ranks are asked to save this long before the time limit
    retries: int = from_zero(3)  # how often a failed job is queued again without a newer checkpoint
    sbatch_options: list[str] = field(default_factory=list, metadata=SECRET)  # further long options
    srun_options: list[str] = field(default_factory=list, metadata=SECRET)  # further long options
    setup: list[str] = field(default_factory=list, metadata=SECRET)  # lines of shell, run before the ranks start
    python: str | None = verbatim()  # None is the one that submits, or `python` in a container
    container: ContainerConfig = field(default_factory=ContainerConfig)
    gpu_memory: float = 80.0  # GiB of one GPU, for the planner

    @property
    def node_ranks(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.node_ranks
