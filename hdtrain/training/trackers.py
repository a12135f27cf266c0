"""W&B and TensorBoard. Each has a thread of its own, so neither an error nor a stall in one reaches training."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from hdtrain.background import Background
from hdtrain.config.schema import Config
from hdtrain.errors import require

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 60.0  # the longest that the end of a stage waits for W&B


class _Client(Protocol):
    def log(self, line: dict[str, Any]) -> None: ...
    def finish(self, failed: bool) -> None: ...


class _Wandb:
    def __init__(self, config: Config, folder: Path) -> None:
        import wandb

        options, home = config.wandb, folder / "wandb"
        home.mkdir(exist_ok=True)
        # Random, and kept with the stage: a requeue finds it, and a new run in a reused path does not.
        if not (home / "id").is_file() or not (home / "id").read_text().strip():
            (home / "id").write_text(secrets.token_hex(8) + "\n")
        group = options.group or folder.resolve().parent.name
        wandb.setup(wandb.Settings(silent=True))  # else it may ask for a key, on a terminal that nobody watches
        self._run = wandb.init(
            project=options.project,
            entity=options.entity,
            group=group,
            name=f"{group}-{config.stage.name}",
            job_type=config.stage.name,
            tags=options.tags or None,
            id=(home / "id").read_text().strip(),
            resume="allow",
            reinit="create_new",
            mode=None if options.mode == "auto" else options.mode,  # type: ignore[arg-type]
            dir=folder,
            config=asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", finish_timeout=UPLOAD_SECONDS),
        )
        # W&B drops a line whose own step goes back, as ours does after a resume. So ours is a field, and the x axis.
        self._run.define_metric("*", step_metric="step")
        log.info("W&B: %s", f"offline, in {home}" if self._run.offline else self._run.url)

    def log(self, line: dict[str, Any]) -> None:
        self._run.log(line)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _TensorBoard:
    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=30)

    def log(self, line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step":
                self._writer.add_scalar(name, float(value), line["step"])

    def finish(self, failed: bool) -> None:
        self._writer.close()


class Tracker:
    def __init__(self, name: str, connect: Callable[[], _Client]) -> None:
        self._name, self._thread = name, Background(name)
        self._client: _Client
        self._submit(lambda: setattr(self, "_client", connect()))

    def log(self, line: dict[str, Any]) -> None:
        self._submit(lambda: self._client.log(line))

    def close(self, failed: bool) -> None:
        self._submit(lambda: self._client.finish(failed))
        if not self._thread.close(3 if failed else UPLOAD_SECONDS):
            log.warning("%s did not finish in time. metrics.jsonl has every step.", self._name)

    def _submit(self, action: Callable[[], None]) -> None:
        def reported() -> None:
            try:
                action()
            except Exception as error:
                log.warning("%s failed, and training goes on without it: %s", self._name, error)
                raise

        self._thread.submit(reported)


def check_trackers(config: Config) -> None:
    require(
        not config.tensorboard.enabled or find_spec("tensorboard"),
        "tensorboard.enabled is true, but TensorBoard is not installed. Run: pip install tensorboard",
    )


def open_trackers(config: Config, folder: Path, step: int) -> list[Tracker]:
    """For the stage in `folder`, which goes on after `step`."""
    trackers = [Tracker("W&B", lambda: _Wandb(config, folder))] if config.wandb.project else []
    if config.tensorboard.enabled:
        trackers.append(Tracker("TensorBoard", lambda: _TensorBoard(folder, step)))
    return trackers
