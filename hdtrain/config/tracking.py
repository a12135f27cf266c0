"""The keys under `wandb` and `tensorboard`."""

from dataclasses import dataclass

from hdtrain.config.fields import verbatim


@dataclass
class WandbConfig:
    project: str | None = verbatim()


@dataclass
class TensorBoardConfig:
    enabled: bool = False
