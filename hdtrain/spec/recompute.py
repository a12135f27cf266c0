"""What each layer gives up after its forward pass, and computes again for its backward pass."""

from dataclasses import dataclass
from enum import IntEnum


class Recompute(IntEnum):
    """Each level includes those before it, and costs more time for the bytes that it frees."""

    NOTHING = 0
    ELEMENTWISE = 1  # the outputs of norms, RoPE, gates and activations
    DISPATCH = 2  # the copies of rows that experts read
    GATE_UP = 3  # the first matmul of an MLP or an expert
    PROJECTIONS = 4  # that of a mixer. The residuals stay, and attention's output and log-sum-exp
    LAYER = 5  # all but the layer's input


@dataclass(frozen=True)
class Recomputation:
    """The model runs it, and the planner counts it."""

    levels: tuple[Recompute, ...] = (Recompute.NOTHING,)  # repeated over the layers

    @classmethod
    def of_setting(cls, recompute: bool | str) -> "Recomputation":
        """Of train.recompute. Under `auto`, only the planner can say what more is needed."""
        return cls((Recompute.LAYER if recompute is True else Recompute.NOTHING,))

    def of(self, layer: int) -> Recompute:
        return self.levels[layer % len(self.levels)]

    @property
    def condensed(self) -> "Recomputation":
        """Each level once, so that a model of few layers meets them."""
        return Recomputation(tuple(sorted(set(self.levels), reverse=True)))

    def __bool__(self) -> bool:
        return any(self.levels)
