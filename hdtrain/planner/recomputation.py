"""`train.recompute=auto`: the least that the layers of one pipeline rank must recompute."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from hdtrain.spec.recompute import Recompute

Levels = dict[int, Recompute]  # by layer


def least_recomputation(
    layers: Sequence[int], freed: Callable[[int, Recompute], float], fits: Callable[[Levels], bool]
) -> Levels:
    """Raises one of `layers` after another by a level, until they fit. All reach a level before any has the next.

    A layer passes over a level that frees no more of its bytes. If nothing fits, they free all that they can.
    """
    steps = [
        (layer, level)
        for level in list(Recompute)[1:]
        for layer in layers
        if freed(layer, level) > freed(layer, Recompute(level - 1))
    ]

    def after(count: int) -> Levels:
        return dict.fromkeys(layers, Recompute.NOTHING) | dict(steps[:count])

    if fits(after(0)):
        return after(0)
    if not fits(after(len(steps))):
        return after(len(steps))
    return after(bisect_left(range(len(steps)), True, lo=1, key=lambda count: fits(after(count))))
