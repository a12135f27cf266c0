"""Stream-factorized attention on fused kernels, over plain tensors."""

from hdkernels.documents import Documents
from hdkernels.selection import available_backends
from hdkernels.streams import stream_attention

__all__ = ["Documents", "available_backends", "stream_attention"]
