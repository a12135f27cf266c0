"""The objectives that train.objective names."""

from hdtrain.config.schema import Config
from hdtrain.errors import require
from hdtrain.extensions import named_class
from hdtrain.objectives.base import NextToken, Objective
from hdtrain.objectives.distill import Distill
from hdtrain.objectives.dpo import DPO

OBJECTIVES = {"next_token": NextToken, "distill": Distill, "dpo": DPO}


def objective_of(config: Config, given: Objective | None = None) -> Objective:
    """Checked against `config`. `given` is an object of the Python API."""
    name = config.train.objective
    objective = given
    if objective is None:
        objective = named_class("train.objective", name, Objective, OBJECTIVES).from_config(config)
    objective.check(config)
    used, _ = objective.reference_model(config) or (None, None)
    for key, value in {"distill.teacher": config.distill.teacher, "train.reference": config.train.reference}.items():
        require(
            value is None or key == used,
            f"{key} is set, but train.objective={name} has no use for it. Choose an objective that has, as "
            f"+stage={'distill' if key.startswith('distill') else 'dpo'} does, or set {key}=null.",
        )
    return objective
