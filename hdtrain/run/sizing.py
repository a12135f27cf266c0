"""What a practitioner would choose for a budget. Nothing here knows the number of ranks or of streams."""

import math

from hdtrain.config.schema import Config
from hdtrain.data.loader.size import TextSize

MOST_STEP_TOKENS = 2**22
TUNING_STEPS, FEWEST_STEP_TOKENS = 256, 256
LONGEST_TEXT = 4096  # tokens in a sequence
LONGEST_EXAMPLE = 32768  # for a model that states no context
UNSTATED_CONTEXT = 256
VALIDATION_TOKENS = 2**20


def _power_below(value: float) -> int:
    return 1 << max(0, int(value).bit_length() - 1)


def epochs(config: Config) -> float:
    return config.train.epochs or (3 if config.data.chat else 2 if config.train.objective == "distill" else 1)


def step_tokens(budget: float, *, of_examples: bool = False) -> int:
    """The useful batch grows with about the root of the budget: 256K tokens for 1B, and 4M from 70B on.

    A format is learnt by steps and not by tokens, so few conversations or pairs are taken in smaller batches.
    """
    tokens = min(_power_below(16 * math.sqrt(budget)), MOST_STEP_TOKENS)
    return min(tokens, max(_power_below(budget / TUNING_STEPS), FEWEST_STEP_TOKENS)) if of_examples else tokens


def budget_of_steps(steps: int) -> int:
    """The budget for which `step_tokens` gives this many steps."""
    return (16 * steps) ** 2


def seq_len(config: Config, budget: float, context: int | None, examples: TextSize | None) -> int:
    """`context` is what the base was made for or trained at. Conversations and pairs must fit whole."""
    limit = config.model.max_length
    tokens = step_tokens(budget, of_examples=config.data.has_examples)
    length = min(max(tokens // 8, 32), _power_below(context or limit or UNSTATED_CONTEXT), LONGEST_TEXT)
    most = max(limit, context or 0) if limit else LONGEST_EXAMPLE
    if not (needed := examples.needed_length(most) if examples else 0):
        return length
    return max(length, min(_power_below(2 * needed - 1), most if needed <= most else 2 * most))  # a pair's two sides


def global_batch(budget: float, length: int, *, of_examples: bool = False) -> int:
    """Long sequences still come eight to a step, if that leaves 32 steps.

    One that a long conversation or pair has made long may hold little else, so no step should be that alone.
    """
    tokens = step_tokens(budget, of_examples=of_examples)
    fewest = 2 if of_examples and tokens < length <= budget / 2 else 1
    return max(_power_below(tokens / length), min(8, _power_below(budget / length / 32)), fewest)


def warmup(steps: int) -> float:
    """5% of the schedule, at most 2,000 steps. A short one gets 10 steps, or a tenth."""
    steps = max(steps, 1)
    return min(max(0.05, min(0.1, 10 / steps)), 2000 / steps)


def valid_sequences(budget: float, length: int) -> int:
    return max(32, _power_below(min(budget / 200, VALIDATION_TOKENS) / length))


def valid_every(steps: int) -> int:
    return min(max(-(-steps // 20), 20), 1000)
