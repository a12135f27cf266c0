"""Speed and memory, measured."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
