"""Keys that would have no effect beside a user's own class, although the run's config.yaml would record them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from hdtrain.config.schema import Config
from hdtrain.data.loader.custom import DataSource
from hdtrain.errors import require
from hdtrain.objectives import OBJECTIVES
from hdtrain.objectives.base import Objective
from hdtrain.optim.muon import Muon
from hdtrain.step.trainer import UPDATE_RULES, update_rule
from hdtrain.training.callbacks import Callback

_DEFAULTS = Config()
_OF_OBJECTIVES = ("dpo.beta", "distill.temperature", "distill.next_token")  # each is the attribute of that name
_WITHOUT_KEYS = {vars(base)["from_config"].__func__ for base in (Objective, DataSource, Callback)}


@dataclass(frozen=True)
class UnusedKeys:
    """A key is refused if it is `typed`, or not at its default."""

    config: Config
    typed: Collection[str]

    def _is_typed(self, key: str) -> bool:
        return key in self.typed or f"stages.{self.config.stage.name}.{key}" in self.typed

    def _refuse(self, reason: str, *keys: str) -> None:
        for key in keys:
            value = attrgetter(key)(self.config)
            is_set = self._is_typed(key) or value != attrgetter(key)(_DEFAULTS)
            require(not is_set, f"{key}={value} would have no effect, as {reason}. Leave the key out.")

    def refuse_beside_objective(self, objective: Objective) -> None:
        for key in _OF_OBJECTIVES if self.config.train.objective not in OBJECTIVES else ():
            name, kind = key.partition(".")[2], type(objective).__name__
            if not hasattr(objective, name):
                self._refuse(f"the objective {kind} has no `{name}`", key)
            elif (own := getattr(objective, name)) != attrgetter(key)(self.config):
                self._refuse(f"this {kind} was built with {name}={own}, which is the place to set it", key)

    def refuse_beside_rule(self) -> None:
        optim = self.config.optim
        if optim.name not in UPDATE_RULES and not isinstance(update_rule(optim), Muon):
            self._refuse(f"{optim.name} is not Muon", "optim.muon_momentum", "optim.muon_scale")

    def refuse_beside_source(self, source: DataSource) -> None:
        data, reason = self.config.data, f"{type(source).__name__} makes the data"
        # It does replace the text that a config file, or a trial's other arms, have.
        self._refuse(reason, "data.most_epochs", *["data.train"] * bool(data.train and self._is_typed("data.train")))
        if not (data.valid or data.valid_sets):
            self._refuse(reason, "data.text_field", "data.skip_bad_records")
        if data.valid_fraction and not data.valid and type(source).validation is DataSource.validation:
            self._refuse(f"{reason}, and has no `validation` method", "data.valid_fraction")

    def refuse_beside_instances(self, instances: Sequence[Any]) -> None:
        """They are not built by `from_config`. But all except an objective are shown the config, and may read it."""
        config = self.config
        is_read = config.data.source or config.train.callbacks or not all(map(_is_blind, instances))
        for instance in instances:
            is_configurable = getattr(instance.from_config, "__func__", None) not in _WITHOUT_KEYS
            for name, value in config.custom.items():
                own = getattr(instance, str(name), None)
                differs = isinstance(own, int | float | str) and own != value
                require(
                    not (is_configurable and differs) and (is_read or own == value),
                    f"custom.{name}={value} would have no effect, as {type(instance).__name__} is given as an "
                    "instance. Give the value to its constructor, or name the class by its key.",
                )


def _is_blind(instance: object) -> bool:
    return isinstance(instance, Objective) and type(instance).check.__module__.startswith("hdtrain.")
