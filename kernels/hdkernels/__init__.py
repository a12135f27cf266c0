"""Stream-factorized attention on fused kernels, over plain tensors."""

from hdkernels.documents import Documents
from hdkernels.streams import stream_attention

__all__ = ["Documents", "stream_attention"]
