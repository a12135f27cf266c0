"""The Slurm job of one stage: its sbatch options and its script."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from hdtrain.cluster.container import container_prefix
from hdtrain.config.cluster import ClusterConfig
from hdtrain.config.overrides import key_of
from hdtrain.config.redaction import is_secret
from hdtrain.config.schema import Config


@dataclass(frozen=True)
class Job:
    stage: str
    run_dir: Path
    options: list[str]  # for sbatch
    body: str

    @property
    def folder(self) -> Path:
        return slurm_folder(self.run_dir)

    @property
    def log(self) -> Path:
        return self.folder / f"{self.stage}.log"

    @property
    def sbatch_options(self) -> list[str]:
        label = re.sub(r"[^A-Za-z0-9_=+.-]+", "_", self.run_dir.name)[:60]
        name = f"{self.stage}.{label}{run_tag(self.run_dir)}"
        return [f"--job-name={name}", *self.options, f"--output={_no_pattern(self.log)}"]

    @property
    def script(self) -> str:
        return "\n".join(["#!/bin/bash", *map(_directive, self.sbatch_options), "", self.body])


def make_job(config: Config, overrides: Sequence[str], config_dir: Path | None) -> Job:
    """The job that runs `hdtrain train` with `overrides`, whose target is `config`."""
    cluster, run_dir = config.cluster, Path(config.run.dir).expanduser().resolve()
    # As typed too: inside a container, a link to the run folder leads nowhere unless it is mounted.
    folders = [run_dir, Path(config.run.dir).expanduser().absolute()]
    # Only this script needs them, and anyone can read a rank's command line, in ps or sacct.
    arguments = [override for override in overrides if not is_secret(key_of(override))]
    if config_dir is not None:
        folders.append(config_dir.resolve())
        arguments.append(f"--config-dir={config_dir.resolve()}")
    container = container_prefix(cluster, Path.cwd(), folders)
    python = cluster.python or ("python" if container else sys.executable)
    # -P keeps the user's files in the working folder from shadowing modules.
    command = [*([word] for word in (*cluster.srun_options, *container)), [python, "-P", "-m", "hdtrain.cli.rank"]]
    command += [[argument] for argument in arguments]
    body = [
        "set -e",
        f"cd {shell_word(str(Path.cwd()))}",
        f"attempts_folder={shell_word(str(slurm_folder(run_dir)))}",
        "record=$attempts_folder/attempts.tsv",
        f"retries={cluster.retries} run_tag={run_tag(run_dir)}",
        "",
        (files("hdtrain.cluster") / "job.sh").read_text(encoding="utf-8").partition("\n")[2],
        *cluster.setup,
        "",
        " \\\n    ".join(["run_ranks", *(" ".join(map(shell_word, words)) for words in command)]),
        "",
    ]
    return Job(config.stage.name, run_dir, _sbatch_options(cluster), "\n".join(body))


def run_tag(run_dir: Path) -> str:
    """Ends the name of every job of this run folder."""
    return "." + hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:10]


def slurm_folder(run_dir: Path) -> Path:
    return run_dir / "slurm"


def resource_options(cluster: ClusterConfig, own: dict[str, object]) -> list[str]:
    """For sbatch: what every job asks for, and its `own`."""
    gpus = ":".join(filter(None, ["gpu", cluster.gpu_type, str(cluster.gpus_per_node)]))
    values = {name: getattr(cluster, name) for name in ("partition", "account", "qos", "time")} | {
        "gres": gpus if cluster.gpus_per_node else None,
        "cpus-per-task": cluster.cpus_per_rank,
        "mem": cluster.memory,
        "open-mode": "append",
    }
    return [f"--{name}={value}" for name, value in (values | own).items() if value is not None]


def _sbatch_options(cluster: ClusterConfig) -> list[str]:
    own: dict[str, object] = {
        "nodes": cluster.nodes,
        "ntasks-per-node": cluster.node_ranks,
        "signal": f"B:USR1@{cluster.stop_seconds}",
        "kill-on-invalid-dep": "yes",  # else the stages after a failed one wait for ever
    }
    return [*resource_options(cluster, own), "--requeue", *cluster.sbatch_options]


def _no_pattern(path: Path) -> str:
    """Slurm expands `%j` and the like in a file name, unless it holds a backslash, which then escapes."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _directive(option: str) -> str:
    """sbatch has quoting rules of its own, and no way to write a line break. Its command line has every option."""
    if option.isprintable() and not set(option) & set("\\'\""):
        name, equals, value = option.partition("=")
        return f"#SBATCH {name}{equals}{shlex.quote(value) if equals else ''}"
    return f"# On the command line of sbatch: {shell_word(option)}"


def shell_word(text: str) -> str:
    """`text` as one word of bash, on one line."""
    if text.isprintable() and not set(text) & set("$`\\'"):
        return shlex.quote(text)
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(character: str) -> str:
    if character in "\\'":
        return "\\" + character
    return character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
