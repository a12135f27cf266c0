"""Stages, the training step and its metrics."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
