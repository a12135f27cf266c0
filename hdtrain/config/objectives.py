"""The keys under `distill` and `dpo`."""

from dataclasses import dataclass

from hdtrain.config.fields import fraction, path_or_url


@dataclass
class DistillConfig:
    teacher: str | None = path_or_url()  # a model with the student's vocabulary, of any size and any n
    temperature: float = 1.0  # of both softmaxes; the KL is multiplied by its square
    next_token: float = fraction(0.0)  # the share of the next-token loss; the KL has the rest


@dataclass
class DPOConfig:
    beta: float = 0.1  # a larger one keeps the model closer to its reference
