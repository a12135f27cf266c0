"""The keys under `lora`."""

from dataclasses import dataclass, field

from hdtrain.config.fields import from_zero


@dataclass
class LoRAConfig:
    rank: int = from_zero(0)  # 0 is no LoRA; else the backbone is frozen
    alpha: float | None = None  # an adapter counts alpha / rank times; None is the rank
    targets: list[str] = field(default_factory=lambda: ["attention", "mlp", "experts"])  # or projections, such as q
    train_head: bool = True  # an untied head trains whenever the embedding tables do, as a tied one does

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


NO_LORA = LoRAConfig()
