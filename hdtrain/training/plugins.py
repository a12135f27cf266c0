"""A stage's objective, data source and callbacks: the objects that the Python API was given, or what keys name."""

from collections.abc import Sequence
from dataclasses import dataclass

from hdtrain.config.schema import Config
from hdtrain.data.loader.custom import DataSource
from hdtrain.extensions import named_class
from hdtrain.objectives import objective_of
from hdtrain.objectives.base import Objective
from hdtrain.partition.reference import ReferencePlan
from hdtrain.torch_state import torch_restored
from hdtrain.training.callbacks import Callback
from hdtrain.training.monitoring.profiling import Profiler
from hdtrain.training.monitoring.progress_bar import ProgressBar
from hdtrain.training.monitoring.trackers import TensorBoard, Wandb, check_trackers
from hdtrain.training.reference import ReferenceModel, open_reference
from hdtrain.training.unused_keys import UnusedKeys


@dataclass(frozen=True)
class Plugins:
    given_objective: Objective | None = None
    given_source: DataSource | None = None
    given_callbacks: Sequence[Callback] = ()
    typed_keys: frozenset[str] = frozenset()  # among the overrides that came with those

    @torch_restored()
    def objective(self, config: Config) -> Objective:
        return objective_of(config, self.given_objective)

    def reference_model(self, config: Config) -> ReferenceModel | None:
        return open_reference(config, self.objective(config))

    def source(self, config: Config) -> DataSource | None:
        if self.given_source is not None or config.data.source is None:
            return self.given_source
        return named_class("data.source", config.data.source, DataSource).from_config(config)

    @torch_restored()
    def callbacks(self, config: Config) -> list[Callback]:
        is_on: dict[type[Callback], object] = {
            ProgressBar: True,
            Wandb: config.wandb.project,
            TensorBoard: config.tensorboard.enabled,
            Profiler: config.train.profile_step,
        }
        kinds = [*filter(is_on.get, is_on), *_named_callbacks(config)]
        return [*(kind.from_config(config) for kind in kinds), *self.given_callbacks]

    def check(self, config: Config, ranks: int) -> None:
        """It loads a user's classes, and builds only the objective: the others may take long, or open files."""
        check_trackers(config)
        _named_callbacks(config)
        if config.data.source and self.given_source is None:
            named_class("data.source", config.data.source, DataSource)
        unused, given = UnusedKeys(config, self.typed_keys), (self.given_objective, self.given_source)
        unused.refuse_beside_objective(self.objective(config))
        unused.refuse_beside_rule()
        unused.refuse_beside_instances([each for each in (*given, *self.given_callbacks) if each is not None])
        if reference := self.reference_model(config):
            reference.planned.check_layout(config, ranks)


BY_KEYS = Plugins()


def reference_plan(config: Config, plugins: Plugins = BY_KEYS) -> ReferencePlan | None:
    """For the planner."""
    reference = plugins.reference_model(config)
    return reference.planned if reference else None


def _named_callbacks(config: Config) -> list[type[Callback]]:
    return [named_class("train.callbacks", name, Callback) for name in config.train.callbacks]
