"""Measures speed and memory on one device, and prints Markdown tables. Run nothing else meanwhile."""

import argparse
from pathlib import Path

from hdtrain.config.checks import check_config
from hdtrain.config.compose import compose
from hdtrain.config.overrides import key_of
from hdtrain.errors import require

TRAINING_SECTIONS = ("steps", "attention", "memory")
REFERENCE = ("stage=hd4", "model=reference", "data.seq_len=2048", "train.global_batch=1")


def _counts(text: str) -> list[int]:
    if not all(part.isdecimal() and int(part) > 0 for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4")
    return [int(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="SECTION|KEY=VALUE",
        help=f"any of {', '.join(TRAINING_SECTIONS)} (the default) and decode; overrides after {' '.join(REFERENCE)}",
    )
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="more config files, laid out like configs/")
    parser.add_argument("--streams", type=_counts, default=[1, 2, 4, 8], metavar="N,…", help="default: 1,2,4,8")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each case; the median counts (default: 3)")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the cost of a step against n")
    decode = parser.add_argument_group("decode")
    decode.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    decode.add_argument("--batch-sizes", type=_counts, default=[1, 8], metavar="N,…", help="default: 1,8")
    decode.add_argument("--prompt-lengths", type=_counts, default=[32, 512], metavar="N,…", help="default: 32,512")


def run(options: argparse.Namespace) -> None:
    overrides = [word for word in options.words if "=" in word]
    sections = [word for word in options.words if "=" not in word] or list(TRAINING_SECTIONS)
    for name in sections:
        require(name in (*TRAINING_SECTIONS, "decode"), f"There is no section {name!r}. See hdtrain bench --help.")
    require(options.rounds > 0, f"--rounds is {options.rounds}, but must be above 0.")
    defaults = [item for item in REFERENCE if key_of(item) not in map(key_of, overrides)]
    config = compose([*defaults, *overrides], config_dir=options.config_dir)
    check_config(config)
    require(
        config.init.checkpoint is None, "bench builds random weights: give the shape with model=NAME or model.* keys."
    )

    from hdtrain.bench import sections as bench
    from hdtrain.engine import world
    from hdtrain.method.ranks import check_layout

    check_layout(config, ranks=1)
    if training := [name for name in sections if name != "decode"]:
        measure = {
            "steps": lambda: bench.steps_section(config, options.streams, options.rounds, options.plot),
            "attention": lambda: bench.attention_section(config, options.rounds),
            "memory": lambda: bench.memory_section(config),
        }
        with world.layout(config.parallel):
            print(bench.heading(config), end="\n\n", flush=True)
            for name in training:
                print(measure[name](), end="\n\n", flush=True)
    if "decode" in sections:
        from hdtrain.bench.decode import decode_report

        print(decode_report(options.model, options.batch_sizes, options.prompt_lengths))
