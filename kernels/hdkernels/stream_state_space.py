"""Backends for Mamba-2's recurrence, which `stream_delta_rule` runs over packed documents and streams."""

from importlib import import_module

from torch import Tensor

from hdkernels.documents import Documents
from hdkernels.state_space import chunked_state_space
from hdkernels.stream_delta_rule import rerun

FORGETS_ALL = -120.0  # a log-decay whose exponential is 0 in float32


def in_torch(inputs: list[Tensor], documents: Documents) -> Tensor:
    return rerun(chunked_state_space, *inputs, documents.positions[None])[0]


def in_fla(inputs: list[Tensor], documents: Documents) -> Tensor:
    """It is linear attention with one decay for each head. Run again, so that no head's copy of B and C is kept."""

    def attend(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, step_size: Tensor) -> Tensor:
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        written = (v * step_size[..., None]).to(v.dtype)
        # Told of the documents, the kernel would hold a state for each, however short: gigabytes for a few thousand.
        log_decay = log_decay.masked_fill(documents.positions[:, None] == 0, FORGETS_ALL)
        return import_module("fla.ops.simple_gla").chunk_simple_gla(q, k, written, log_decay, scale=1.0)[0]

    return rerun(attend, *inputs)
