"""For each kind of mixer: which kernel a layer takes, and how that kernel is checked."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from hdkernels.stream_delta_rule import fla_unsupported_reason
from hdtrain.config.model import DeltaNetConfig, ModelConfig
from hdtrain.doctor.attention import Form, examine_attention
from hdtrain.doctor.deltanet import examine_deltanet
from hdtrain.doctor.finding import Finding
from hdtrain.doctor.isolation import Examiner
from hdtrain.engine import world
from hdtrain.engine.settings import Execution
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.model.core_attention import choose_backend, is_staircase
from hdtrain.model.deltanet import choose_delta_backend


class MixerKernels(ABC):
    @abstractmethod
    def choice(self, plan: Plan, layer: LayerPlan, execution: Execution) -> tuple[str, Hashable]:
        """The backend's name, and the form in which the layer calls it."""

    @abstractmethod
    def examine(
        self, examiner: Examiner, backend: str, form: Any, model: ModelConfig, execution: Execution
    ) -> list[Finding]: ...

    def advice(self, backend: str) -> str | None:
        """What a user should know of running on this backend."""
        return None

    def added_to(self, small: ModelConfig, tp: int) -> ModelConfig:
        """The model of the training check, with a layer of this kind among its first if it has none."""
        return small


class _Attention(MixerKernels):
    def choice(self, plan: Plan, layer: LayerPlan, execution: Execution) -> tuple[str, Hashable]:
        form = Form(layer.cross_stream, layer.window is not None, is_staircase(layer))
        return choose_backend(plan, layer, execution)[0], form

    def examine(
        self, examiner: Examiner, backend: str, form: Any, model: ModelConfig, execution: Execution
    ) -> list[Finding]:
        group, split = model.heads // model.kv_heads, execution.parallel.cp > 1
        return examine_attention(examiner, backend, form, execution.dtype, model.head_dim, group, split=split)


class _DeltaNet(MixerKernels):
    def choice(self, plan: Plan, layer: LayerPlan, execution: Execution) -> tuple[str, Hashable]:
        return choose_delta_backend(execution)[0], "DeltaNet"

    def examine(
        self, examiner: Examiner, backend: str, form: Any, model: ModelConfig, execution: Execution
    ) -> list[Finding]:
        return examine_deltanet(examiner, backend, execution.dtype, model.deltanet)

    def advice(self, backend: str) -> str | None:
        if backend == "torch" and world.device().type == "cuda" and (reason := fla_unsupported_reason(world.device())):
            return f"DeltaNet runs in plain torch, which is slow: {reason}. Install hdtrain's deltanet extra."
        return None

    def added_to(self, small: ModelConfig, tp: int) -> ModelConfig:
        second = [layer == 1 for layer in range(small.layers + 1)]
        sizes = DeltaNetConfig(second, key_heads=tp, value_heads=2 * tp, key_dim=64, value_dim=64)
        return replace(small, layers=small.layers + 1, deltanet=sizes)


# By `Mixer.name`.
KERNELS: dict[str, MixerKernels] = {
    **dict.fromkeys(("attention", "latent attention"), _Attention()),
    "deltanet": _DeltaNet(),
}
