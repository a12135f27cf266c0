"""When a key may change in a run that has begun. Its field's type says so, or else that of its section."""

from enum import Enum, auto
from typing import Annotated, TypeVar

T = TypeVar("T")


class MayChange(Enum):
    FREELY = auto()  # it alters neither the model nor its gradients
    AT_ANY_STEP = auto()  # it steers training from there on; the rule of a key that states none
    BETWEEN_STAGES = auto()
    NEVER = auto()


Incidental = Annotated[T, MayChange.FREELY]
Steering = Annotated[T, MayChange.AT_ANY_STEP]
PerStage = Annotated[T, MayChange.BETWEEN_STAGES]
Fixed = Annotated[T, MayChange.NEVER]
