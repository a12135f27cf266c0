"""The gated delta rule and its short convolution, in plain torch.

`positions` count the earlier tokens that a token may see, so they start again with each packed document. With None a
token sees all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DELTA_CHUNK = 64  # tokens


def convolution_taps(x: Tensor, size: int, positions: Tensor | None) -> list[Tensor]:
    """x is […, size − 1 earlier tokens and then the tokens, streams, channels] → what each tap reads, oldest first."""
    tokens = x.shape[-3] - size + 1
    taps = [x.narrow(-3, tap, tokens) for tap in range(size)]
    if positions is None:
        return taps
    return [torch.where(positions[..., None, None] >= size - 1 - at, tap, 0) for at, tap in enumerate(taps)]


def convolve(taps: list[Tensor], weight: Tensor) -> Tensor:
    """`weight` is […, channels, size]. The result is float32, or wider."""
    exact = weight.to(torch.promote_types(weight.dtype, torch.float32))
    out = taps[0] * exact[..., 0]
    for at in range(1, len(taps)):
        out = torch.addcmul(out, taps[at], exact[..., at])
    return out


def chunked_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    positions: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token: S ← decay · S;  S ← S + beta · k (v − Sᵀk)ᵀ;  output Sᵀq / √d, with q and k of unit length.

    q and k are [batch, tokens, key heads, d], v [batch, tokens, heads, dv], `log_decay` and `beta`
    [batch, tokens, heads], `positions` [batch, tokens]. Returns the output, and the last S: [batch, heads, d, dv].
    """
    (batch, tokens, heads, _), dtype = v.shape, v.dtype
    exact = torch.promote_types(dtype, torch.float32)

    q, k = (_unit(x.to(exact)).repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    q, k, v = in_chunks(q / q.shape[-1] ** 0.5), in_chunks(k), in_chunks(v.to(exact))
    beta = in_chunks(beta[..., None].to(exact))
    within, of_state = (x.to(exact) for x in decays(in_chunks(log_decay[..., None]), positions))

    # What a token writes depends on what those before it wrote: a triangular system for each chunk.
    earlier = (beta * k) @ k.mT * within
    wanted = beta * torch.cat([v, k * of_state], -1)
    solved = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
    fresh, recalled = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores, to_the_end = q @ k.mT * within, (k * within[..., -1, :, None]).mT

    state = q.new_zeros(batch, heads, k.shape[-1], v.shape[-1]) if state is None else state
    outputs = []
    chunks = zip(fresh, recalled, q * of_state, scores, to_the_end, of_state[..., -1:, :], strict=True)
    for own, recall, reading, score, writing, kept in chunks:
        written = own - recall @ state
        outputs.append(reading @ state + score @ written)
        state = kept * state + writing @ written
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(dtype), state


def in_chunks(x: Tensor) -> Tensor:
    """→ [chunks, batch, heads, size, ·]. The padding has beta 0 and decay 1, so it leaves the state alone."""
    size = min(DELTA_CHUNK, x.shape[1])
    return F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def decays(log_decay: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """How much a token gets of each earlier one in its chunk, […, size, size], and of the state, […, size, 1]."""
    size = log_decay.shape[-2]
    index = torch.arange(size, device=log_decay.device)[:, None]
    if positions is None:
        reach = torch.full_like(index, size)
    else:
        missing = torch.arange(1, -positions.shape[1] % size + 1, device=positions.device)
        reach = torch.cat([positions, positions[:, -1:] + missing], 1)  # padding prolongs the last document
        reach = reach.unflatten(1, (-1, size)).transpose(0, 1)[:, :, None, :, None]
    # Sums over a chunk reach the hundreds, and their differences would lose four digits in float32.
    total, distance = log_decay.double().cumsum(-2), index - index.T
    within = (total - total.mT).masked_fill((distance < 0) | (distance > reach), -torch.inf)
    return within.exp(), total.exp() * (reach > index)
