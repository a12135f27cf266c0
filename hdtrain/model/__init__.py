"""The mathematics of the model, on Megatron-core's parallel parts."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
