"""Starting each rank in a container."""

from collections.abc import Sequence
from pathlib import Path

from hdtrain.config.cluster import ClusterConfig
from hdtrain.errors import require


def container_prefix(cluster: ClusterConfig, work_dir: Path, folders: Sequence[Path]) -> list[str]:
    """What stands between srun and the rank's command. `work_dir` and `folders` keep their paths inside."""
    container = cluster.container
    if container.runtime == "none":
        return []
    own = [str(folder) for folder in (work_dir, *folders)]
    for path in own:
        require(
            not set(path) & set(',:"\\\n'),
            f"{path!r} cannot be mounted in a container. Choose a path with no comma, colon, double quote, "
            "backslash or line break.",
        )
    mounts = list(dict.fromkeys(mount if ":" in mount else f"{mount}:{mount}" for mount in (*own, *container.mounts)))
    if container.runtime == "pyxis":
        return [
            f"--container-image={container.image}",
            f"--container-mounts={','.join(mounts)}",
            f"--container-workdir={work_dir}",
            *container.options,
        ]
    return [
        "apptainer",
        "exec",
        "--no-eval",  # else it evaluates `$` in the values of variables
        *(["--nv"] if cluster.gpus_per_node else []),
        f"--pwd={work_dir}",
        *(f"--bind={mount}" for mount in mounts),
        *container.options,
        str(container.image),
    ]
