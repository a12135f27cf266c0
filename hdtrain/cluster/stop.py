"""The released home of `training.stop`."""

from hdtrain.training.stop import STOP_FILE, StopRequest

__all__ = ["STOP_FILE", "StopRequest"]
