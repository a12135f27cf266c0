"""Which tensors train."""

from dataclasses import dataclass, field

from hdtrain.config.lora import LoRAConfig
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config
from hdtrain.spec.freezing import EMBEDDINGS, counter_of, frozen_counters, parts_of
from hdtrain.spec.lora import adapter_specs, is_adapter
from hdtrain.spec.part import Specs
from hdtrain.spec.tensors import has_token_rows

ADAPTERS, NEW_ROWS = "lora", "new_rows"  # their counters of missed steps


@dataclass(frozen=True)
class Trainable:
    model: ModelConfig
    frozen: frozenset[str] = frozenset()  # parts. They never take in adapters
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    streams: int = 1
    first_new_token: int | None = None  # rows from here on train even in a frozen table or head

    @classmethod
    def of(cls, config: Config, step: int | None = None) -> "Trainable":
        """In a step of the stage, or else once all has thawed that ever will."""
        thaw = config.optim.frozen_steps
        frozen = {*config.optim.frozen} if thaw is None or (step is not None and step <= thaw) else set()
        if config.lora.rank:
            # No adapter below the head can tell apart tokens whose rows in it are alike, as untrained ones are.
            has_head = config.model.tied_head or (config.lora.train_head and frozen.isdisjoint(EMBEDDINGS))
            frozen |= {"backbone"} if has_head else {"backbone", "head"}
        return cls(config.model, frozenset(frozen), config.lora, config.stage.streams, config.chain.first_new_token)

    def trains(self, key: str) -> bool:
        """Wholly or in part."""
        return not self._is_frozen(key) or self.held_rows(key) > 0

    def trains_row(self, key: str, row: int) -> bool:
        return self.trains(key) and row >= self.held_rows(key)

    def held_rows(self, key: str) -> int:
        """The first rows of a tensor that trains, which stay as they are."""
        return (self.first_new_token or 0) if has_token_rows(key) and self._is_frozen(key) else 0

    def _is_frozen(self, key: str) -> bool:
        return bool(self.frozen) and not is_adapter(key) and not self.frozen.isdisjoint(parts_of(key, self.model))

    def with_adapters(self, specs: Specs) -> Specs:
        return specs | adapter_specs(specs, self.lora)

    def unfrozen(self, specs: Specs) -> Specs:
        return {key: spec for key, spec in specs.items() if self.trains(key)}

    def trained(self, specs: Specs) -> Specs:
        return self.unfrozen(self.with_adapters(specs))

    def counter_of(self, key: str) -> str:
        return ADAPTERS if is_adapter(key) else counter_of(key, self.model)

    @property
    def idle_counters(self) -> list[str]:
        """Those that miss a step. A table's is that of its old rows."""
        return frozen_counters(self.frozen, self.model, self.streams)

    @property
    def frozen_counters(self) -> list[str]:
        """Of the tensors that no optimizer owns."""
        return [each for each in self.idle_counters if not self.held_rows(each)]
