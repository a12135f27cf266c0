"""From a router's logits to each row's experts."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    scoring: str  # softmax or sigmoid
    top_k: int
    renormalize: bool
    groups: int = 1
    top_groups: int = 1


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """[…, experts] → all scores, and the weights and indices of the chosen. `bias` only steers the choice."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranking = scores.detach() if bias is None else scores.detach() + bias
    if routing.top_groups < routing.groups:
        by_group = ranking.unflatten(-1, (routing.groups, -1))
        best = by_group.topk(2).values.sum(-1).topk(routing.top_groups, sorted=False).indices
        closed = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(-1, best, False)
        ranking = by_group.masked_fill(closed[..., None], -torch.inf).flatten(-2)
    chosen = ranking.topk(routing.top_k, sorted=False).indices
    weights = scores.gather(-1, chosen)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)
    return scores, weights, chosen
