"""How rows travel to experts on other ranks: in how many chunks, and to how many places."""

import math

from hdtrain.config.model import ModelConfig

MOST_CHUNKS = 3  # only the first message and the last are exposed; a fourth chunk would hide a twelfth more
# Each chunk reads and writes every expert's float32 gradient, and launches every kernel again. So it needs at least:
ROWS_FOR_AN_EXPERT = 1024
VALUES_FOR_A_RANK = 2**26


def chunk_count(rows: int, model: ModelConfig, ep: int, fp8: bool) -> int:
    """For the `rows` that one rank routes. In FP8, each chunk would also cast all weights again, one at a time."""
    copies = rows * model.moe.top_k
    worthwhile = min(copies * ep // model.moe.experts // ROWS_FOR_AN_EXPERT, copies * model.hidden // VALUES_FOR_A_RANK)
    return 1 if fp8 or ep == 1 else max(1, min(worthwhile, MOST_CHUNKS))


def chance_of_need(model: ModelConfig, places: int) -> float:
    """That a row needs a given one of the ranks or nodes that share the experts, if all choices are as likely."""
    experts, top_k = model.moe.experts, model.moe.top_k
    return 1 - math.comb(experts - experts // places, top_k) / math.comb(experts, top_k)


def copies_sent(model: ModelConfig, ep: int, in_a_node: int) -> tuple[float, float]:
    """Of a row, on average: within nodes, and across them. A node has `in_a_node` of the group's ranks."""
    nodes = -(-ep // in_a_node)
    return ep * chance_of_need(model, ep) * (1 - 1 / min(ep, in_a_node)), (nodes - 1) * chance_of_need(model, nodes)
