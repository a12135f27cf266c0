"""The experiments' layouts are the planner's."""

from dataclasses import replace

import pytest

from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import Hardware
from hdtrain.run.chain import resolve_chain


def estimator_of(config):
    return Estimator(config, Hardware(), [config.data.seq_len])


@pytest.mark.parametrize(
    ("experiment", "last", "gpus"),
    [
        ("qwen3-8b", "hd8", 8),
        pytest.param("welm-80b", "hd8", 256, marks=pytest.mark.long),
        pytest.param("welm-617b", "hd4", 1024, marks=pytest.mark.exhaustive),
    ],
)
def test_no_layout_that_suits_every_stage_is_faster_at_hd4(experiment, last, gpus):
    keys = f"+stage={last}", f"experiment={experiment}", f"model={experiment}", "init.checkpoint=null"
    stages = {config.stage.name: estimator_of(config) for config in resolve_chain(keys).stages}

    def suits_every_stage(layout):
        parallel = layout.config.parallel
        fits = (each.estimate(replace(each.config, parallel=parallel), gpus).fits for each in stages.values())
        return parallel.split == "balanced" and all(fits)

    hd4 = stages["hd4"]
    preset, best = hd4.estimate(hd4.config, gpus), next(filter(suits_every_stage, hd4.fitting(gpus)))
    assert hd4.config.train.recompute == "auto" and suits_every_stage(preset)
    assert preset.seconds <= 1.01 * best.seconds
    if experiment == "qwen3-8b":
        assert preset.repeated == 0 and not stages["hd2"].estimate(stages["hd2"].config, gpus).recomputation
