"""Saving, verifying and loading checkpoints."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
