"""Checks of the installed kernels, on the user's own device."""

import hdtrain.engine  # noqa: F401  (must precede Megatron)
