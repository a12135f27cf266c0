"""What every part says of itself. A row is one stream of one token; a part knows nothing else of streams."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from hdtrain.config.model import ModelConfig
from hdtrain.spec.recompute import Recompute

FLOAT32 = 4  # bytes

# The rows that a tensor works on, and where: the query rows; the key and value rows; or those same rows in the layer
# whose input K and V are projected from. Only for a mirror layer is that another layer.
Side = Literal["query", "key", "source"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    shape: Shape
    split: int | None = None  # the dimension that tensor parallelism divides; None is unsharded on every rank
    init: Literal["normal", "residual", "zeros", "ones", "decay"] = "normal"
    side: Side = "query"
    trained: bool = True
    is_linear: bool = False  # the weight of a linear layer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.init != "zeros"

    def held(self, ranks: int) -> int:
        """Parameters on one of these tensor-parallel ranks."""
        return self.trained * self.size // (1 if self.split is None else ranks)


Specs = dict[str, TensorSpec]


def linear(name: str, shape: Shape, *, split: int | None = 0, bias: bool = False, side: Side = "query") -> Specs:
    """`shape` is [outputs, inputs]. One that is split by its inputs ends a part, and writes to the residual."""
    specs = {name: TensorSpec(shape, split, "residual" if split == 1 else "normal", side, is_linear=True)}
    if bias:
        specs[f"{name}_bias"] = TensorSpec(shape[:1], 0 if split == 0 else None, "zeros", side)
    return specs


def norm(model: ModelConfig, width: int, *, split: int | None = None, side: Side = "query") -> TensorSpec:
    return TensorSpec((width,), split, "zeros" if model.zero_centered_norms else "ones", side)


class Part(ABC):
    """Bytes are those of one row on one of `tp` ranks, where an activation takes `width` bytes."""

    last_input = 0  # values that its last linear reads, on all ranks, if an element-wise function makes those

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    @cached_property
    def tensors(self) -> Specs:
        """By their names within a layer."""
        return self.describe()

    @abstractmethod
    def describe(self) -> Specs: ...

    @abstractmethod
    def split_sizes(self) -> dict[str, int]:
        """What the number of tensor-parallel ranks must divide, by the keys that set it."""

    @abstractmethod
    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        """What autograd keeps until the backward pass, beside the part's input."""

    @abstractmethod
    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        """What exists only while its backward pass runs."""

    @abstractmethod
    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        """What a level below the whole layer gives up of all that the part keeps, but for its linears' inputs."""

    @abstractmethod
    def repeated_flops(self, level: Recompute, side: Side) -> int:
        """What of `flops` such a level repeats."""

    def flops(self, side: Side) -> int:
        """Of a row's forward pass."""
        return 2 * sum(spec.size for spec in self.tensors.values() if spec.is_matrix and spec.side == side)


class Mixer(Part):
    """The part through which a token sees earlier ones."""

    name: str  # its key in the model's and an export's registries
    title: str  # for messages
    names: ClassVar[dict[str, str]] = {}  # of its tensors in an export, where no family says
    softmax = True  # only then has it K and V, which other streams or a mirror could read
    pair_flops = 0  # for each query and each key that it sees, forward
    cached_values = 0  # that generation keeps of each earlier row
    state_size = 0  # float32 values that it keeps of each stream, in their place
    state_passes = 0  # how often a row's forward pass reads or writes that state

    @property
    def cached_heads(self) -> int:
        """The parts into which tensor parallelism can cut what generation keeps."""
        return self.model.heads

    @property
    def recurrence_flops(self) -> int:
        return 2 * self.state_passes * self.state_size

    def flops(self, side: Side) -> int:
        return super().flops(side) + (side == "query") * self.recurrence_flops

    def repeated_flops(self, level: Recompute, side: Side) -> int:
        """Of the linears whose outputs are shared out among the ranks."""
        own = (spec for spec in self.tensors.values() if spec.is_linear and spec.split == 0 and spec.side == side)
        return (level >= Recompute.PROJECTIONS) * 2 * sum(spec.size for spec in own)

    @property
    def decoding_pair_flops(self) -> int:
        return self.pair_flops

    @classmethod
    @abstractmethod
    def claims(cls, model: ModelConfig, layer: int) -> bool:
        """Whether the configuration gives this layer this mixer."""

    @property
    def settings(self) -> object:
        """The keys that count only in a layer with this mixer."""
        return None

    def kv_shapes(self, tokens: int, streams: int, tp: int) -> tuple[Shape, ...]:
        """What one rank of the source layer hands to a mirror layer."""
        return ()

    @abstractmethod
    def exchanged_bytes(self, tp: int, width: int) -> float:
        """What context-parallel ranks trade of a row."""
