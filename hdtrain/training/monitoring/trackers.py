"""W&B and TensorBoard. Each has a thread of its own, so neither an error nor a stall in one reaches training."""

import json
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from hdtrain.background import Background
from hdtrain.config.redaction import redacted
from hdtrain.config.schema import Config
from hdtrain.errors import require
from hdtrain.training.callbacks import SCORE, Metrics, Sink, with_nans

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 60.0  # the longest that the end of a stage waits for W&B


class _Tracker(Sink, ABC):
    """Its three methods run on its thread."""

    name: str

    @abstractmethod
    def connect(self, config: Config, folder: Path, step: int) -> None: ...

    @abstractmethod
    def log(self, line: Metrics) -> None: ...

    @abstractmethod
    def finish(self, failed: bool) -> None: ...

    def on_stage_start(self) -> None:
        self._thread = Background(self.name)
        self._submit(partial(self.connect, redacted(self.stage.config), self.stage.folder, self.stage.step))
        if self.stage.step == 0 and (record := self.stage.folder / "expansion.json").is_file():
            self._submit(lambda: self._log_step_0(json.loads(record.read_bytes())))

    def _log_step_0(self, record: Metrics) -> None:
        """So that each curve starts at the value of the model that the stage took over."""
        after = {f"after/{key}": value for key, value in record["after"].items() if key.startswith(SCORE)}
        self.log(with_nans({"step": 0, **record["before"], **after}))

    def on_step(self, metrics: Metrics) -> None:
        self._submit(partial(self.log, with_nans(metrics)))

    def on_stage_end(self, failed: bool) -> None:
        self._submit(partial(self.finish, failed))
        if not self._thread.close(3 if failed else UPLOAD_SECONDS):
            log.warning("%s did not finish in time. metrics.jsonl has every step.", self.name)

    def _submit(self, action: Callable[[], None]) -> None:
        def reported() -> None:
            try:
                action()
            except Exception as error:
                log.warning("%s failed, and training goes on without it: %s", self.name, error)
                raise

        self._thread.submit(reported)


class Wandb(_Tracker):
    name = "W&B"

    def connect(self, config: Config, folder: Path, step: int) -> None:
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
            # It would upload the command line as typed, Slurm's variables and the URL of git's remote.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, finish_timeout=UPLOAD_SECONDS
            ),
        )
        # W&B drops a line whose own step goes back, as ours does after a resume. So ours is a field, and the x axis.
        self._run.define_metric("*", step_metric="step")
        log.info("W&B: %s", f"offline, in {home}" if self._run.offline else self._run.url)

    def log(self, line: Metrics) -> None:
        self._run.log(line)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoard(_Tracker):
    name = "TensorBoard"

    def connect(self, config: Config, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=30)

    def log(self, line: Metrics) -> None:
        for name, value in line.items():
            if name != "step":
                self._writer.add_scalar(name, float(value), line["step"])

    def finish(self, failed: bool) -> None:
        self._writer.close()


def check_trackers(config: Config) -> None:
    require(
        not config.tensorboard.enabled or find_spec("tensorboard"),
        "tensorboard.enabled is true, but TensorBoard is not installed. Run: pip install tensorboard",
    )
