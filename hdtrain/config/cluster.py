"""The keys under `cluster`."""

from dataclasses import dataclass


@dataclass
class ClusterConfig:
    nodes: int = 1
