"""The outcome of one comparison."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Finding:
    subject: str
    error: float
    limit: float
    detail: str  # the tensor with the largest error, or what was raised

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"{self.subject}: {self.detail}"
        return f"{self.subject}: relative error {self.error:.1e} in {self.detail}, limit {self.limit:.1e}"


def compare(
    subject: str, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], limit: float, floor: float = 1e-30
) -> Finding:
    """The worst tensor's error, relative to its norm or to `floor`, whichever is larger."""
    errors = {}
    for name, exact in expected.items():
        errors[name] = (actual[name].double() - exact.double()).norm().item() / max(exact.double().norm().item(), floor)
        if not math.isfinite(errors[name]):
            return Finding(subject, math.inf, limit, f"{name} is not finite")
    worst = max(errors, key=errors.__getitem__)
    return Finding(subject, errors[worst], limit, worst)


def crashed(subject: str, how: str) -> Finding:
    return Finding(subject, math.inf, 0.0, how)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not finding.passed]
