"""The keys that keep a run alive and its work safe."""

from dataclasses import dataclass

from hdtrain.config.fields import from_zero


@dataclass
class CheckpointConfig:
    every: int = from_zero(500)
    keep: int = 2


@dataclass
class FailuresConfig:
    most_in_a_row: int = 5
