"""Which kernels a model runs on. Training has these as keys of `train`, and the other commands as options."""

from dataclasses import dataclass

from hdtrain.errors import require

ATTENTION = ("auto", "torch", "flash2", "flash3", "flash4", "cudnn", "te")
SWITCH = ("auto", "on", "off")


@dataclass(frozen=True)
class KernelChoice:
    attention: str = "auto"
    transformer_engine: str = "auto"
    startup_check: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("attention", ATTENTION), ("transformer_engine", SWITCH)):
            value = getattr(self, name)
            require(value in choices, f"{name} is {value!r}. Choose from: {', '.join(choices)}.")


AUTO = KernelChoice()
