"""What stages will cost, said before they start. It is modelled from their FLOPs."""

from collections.abc import Sequence

from hdtrain.config.schema import Config
from hdtrain.distributed import speed, world
from hdtrain.distributed.settings import execution_of
from hdtrain.method.plan import make_plan
from hdtrain.partition.reference import step_flops
from hdtrain.planner.hardware import hardware_of
from hdtrain.spec.trainable import Trainable
from hdtrain.training.plugins import BY_KEYS, Plugins, reference_plan

ASSUMED_MFU = 0.4


def sequence_flops(config: Config, plugins: Plugins = BY_KEYS) -> int:
    """Of training on one, if it is one document. Shorter ones cost less."""
    plan = make_plan(config.model, config.hd, config.stage.streams)
    return step_flops(plan, Trainable.of(config), reference_plan(config, plugins), [config.data.seq_len])


def later_steps(config: Config, stages: Sequence[Config], plugins: Plugins = BY_KEYS) -> float:
    """How many of its steps would cost as much as the `stages` after it."""

    def of_a_step(stage: Config) -> int:
        return stage.train.global_batch * sequence_flops(stage, plugins)

    return sum(stage.steps * of_a_step(stage) / of_a_step(config) for stage in stages[stages.index(config) + 1 :])


def describe_duration(work: Sequence[tuple[Config, int]], *, on_cluster: bool, plugins: Plugins = BY_KEYS) -> str:
    """`work` has stages, each with the steps that it has left."""
    flops = seconds = gpu_seconds = 0.0
    for config, steps in work:
        validations = 2 + -(-steps // (config.train.valid_every or steps or 1))  # two are at the expansion
        held_out = validations * min(config.data.valid_sequences, steps * config.train.global_batch)
        is_blend = isinstance(config.data.valid or config.data.train, list)  # its sources' curves take about one more
        sequences = steps * config.train.global_batch + held_out * (1 + is_blend + len(config.data.valid_sets)) / 3
        flops += (own := sequences * sequence_flops(config, plugins))
        seconds += (taken := own / (ASSUMED_MFU * _peak_rate(config, on_cluster)))
        gpu_seconds += taken * config.cluster.nodes * (config.cluster.gpus_per_node or 0) * on_cluster
    minutes = max(1, round(seconds / 60))
    time = f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    time = time if minutes < 72 * 60 else f"{minutes / 1440:,.1f} days"
    where = f"and {gpu_seconds / 3600:,.1f} GPU-hours" if gpu_seconds else "here"
    return f"{flops:.2e} FLOPs with validation: about {time} {where}, at an assumed MFU of {ASSUMED_MFU:.0%}"


def least_hours(config: Config, plugins: Plugins = BY_KEYS, *, on_cluster: bool) -> float:
    """Of all its steps, at the devices' peak."""
    flops = config.steps * config.train.global_batch * sequence_flops(config, plugins)
    return flops / _peak_rate(config, on_cluster) / 3600


def _peak_rate(config: Config, on_cluster: bool) -> float:
    tflops = config.train.peak_tflops
    if on_cluster and config.cluster.gpus_per_node:
        return (tflops or hardware_of(config.cluster).peak_tflops) * 1e12 * config.cluster.ranks
    return speed.peak_rate(tflops, execution_of(config).dtype).flops_per_second * world.size()
