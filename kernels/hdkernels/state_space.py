"""Mamba-2's recurrence in plain torch. It takes and returns what `chunked_delta_rule` does, with C as q and B as k."""

import torch
from torch import Tensor

from hdkernels.delta_rule import decays, in_chunks


def chunked_state_space(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    step_size: Tensor,
    positions: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token: S ← decay · S + step_size · k vᵀ;  output Sᵀq."""
    (batch, tokens, heads, _), dtype = v.shape, v.dtype
    exact, group = torch.promote_types(dtype, torch.float32), heads // k.shape[2]
    q, k, v = in_chunks(q.to(exact)), in_chunks(k.to(exact)), in_chunks(v.to(exact) * step_size[..., None])
    within, of_state = (x.to(exact) for x in decays(in_chunks(log_decay[..., None]), positions))
    own = ((q @ k.mT).repeat_interleave(group, 2) * within) @ v

    state = q.new_zeros(batch, heads, k.shape[-1], v.shape[-1]) if state is None else state
    recalled = []
    chunks = zip(q, k, v * within[..., -1, :, None], of_state[..., -1:, :], strict=True)
    for reading, writing, written, kept in chunks:
        recalled.append(reading.repeat_interleave(group, 1) @ state)
        state = kept * state + writing.repeat_interleave(group, 1).mT @ written
    out = own + of_state * torch.stack(recalled)
    return out.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens].to(dtype), state
