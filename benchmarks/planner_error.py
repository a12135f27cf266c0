"""The planner beside published measurements: python -m benchmarks.planner_error

The steps are from Megatron-Bridge's model verification cards, and the speeds of decoding from the paper.
"""

from dataclasses import replace
from statistics import mean

from hdtrain.config.compose import compose
from hdtrain.method.plan import make_plan
from hdtrain.partition.ranks import as_overrides
from hdtrain.planner.estimate import Estimate, Estimator
from hdtrain.planner.hardware import CARDS, Hardware
from hdtrain.planner.serving import decode_seconds

GPUS, RUN = 16, ("+stage=hd1", "data.seq_len=4096", "train.global_batch=1024")
BRIDGE_SECONDS = {"qwen3-8b": 25.1, "qwen3-30b-a3b": 20.1}  # the best in bf16 on H100s
LAUNCH_MICROSECONDS = (Hardware.launch_microseconds, 30, 120)

H20S, BATCHES = 8, (1, 2, 4, 8, 16, 32)
# WeLM-80B at n=4, in percent of its base's speed, by the input's length. The paper's "short" is taken as 128.
PAPER = {
    128: (88, 76, 74, 70, 60, 61),
    2048: (87, 75, 71, 60, 54, 49),
    8192: (88, 73, 69, 61, 49, 42),
    32768: (83, 68, 60, 47, 44, 27),
}


def best_step(model: str, hardware: Hardware) -> Estimate:
    config = compose([*RUN, f"model={model}"])
    return Estimator(config, hardware, [config.data.seq_len]).fitting(GPUS)[0]


def decoding_percents() -> dict[int, list[float]]:
    config, card = compose(["+stage=hd4", "model=welm-80b"]), CARDS["h20"]
    base, plan = (make_plan(config.model, config.hd, streams) for streams in (1, 4))

    def percent(batch: int, context: int) -> float:
        theirs, ours = (decode_seconds(each, card, H20S, batch, context) for each in (base, plan))
        return 100 * theirs / ours

    return {context: [percent(batch, context) for batch in BATCHES] for context in PAPER}


def decoding_errors(percents: dict[int, list[float]]) -> list[float]:
    return [ours - theirs for context in PAPER for ours, theirs in zip(percents[context], PAPER[context], strict=True)]


def main() -> None:
    print("| Model | Launch, µs | Planned, s | Published, s | Ratio | Layout | Seconds by cause |\n" + "|---" * 7 + "|")
    for model, published in BRIDGE_SECONDS.items():
        for launch in LAUNCH_MICROSECONDS:
            best = best_step(model, replace(Hardware(), launch_microseconds=launch))
            layout = f"{as_overrides(best.config.parallel, best.config.parallel)}, micro-batch {best.micro_batch}"
            causes = ", ".join(f"{cause} {seconds:.1f}" for cause, seconds in vars(best.time).items())
            times = f"{best.seconds:.1f} | {published} | {best.seconds / published:.2f}"
            print(f"| {model} | {launch:g} | {times} | {layout} | {causes} |")

    print(f"\n| Input | Batch {' | '.join(map(str, BATCHES))} |\n|---:{'|---:' * len(BATCHES)}|")
    percents = decoding_percents()
    for context, row in percents.items():
        cells = (f"{ours:.0f} ({theirs})" for ours, theirs in zip(row, PAPER[context], strict=True))
        print(f"| {context:,} | {' | '.join(cells)} |")
    errors = decoding_errors(percents)
    print(f"\nError in points: {mean(map(abs, errors)):.1f} on average, from {min(errors):+.0f} to {max(errors):+.0f}.")


if __name__ == "__main__":
    main()
