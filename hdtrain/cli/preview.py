"""Shows a run's next sequences, or a step's, as the model gets them, and counts each source. It trains nothing."""

import argparse
import io
import sys

from hdtrain.cli.arguments import add_config_arguments
from hdtrain.config.compose import compose
from hdtrain.errors import require

MOST_SEQUENCES = 10_000
SHOWN_TOKENS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "those of `hdtrain train`")
    parser.add_argument("--step", type=int, metavar="N", help="the batch of this step of the stage, past or to come")
    parser.add_argument("--sequences", type=int, metavar="N", help="how many to show (default: 2, or the whole batch)")
    parser.add_argument("--full", action="store_true", help=f"also the middle of runs of over {SHOWN_TOKENS} tokens")


def run(options: argparse.Namespace) -> None:
    count = options.sequences
    require(0 <= (count or 0) <= MOST_SEQUENCES, f"--sequences is {count}, but must be from 0 to {MOST_SEQUENCES:,}.")
    compose(options.overrides, config_dir=options.config_dir)  # a mistyped key need not wait for torch

    from hdtrain.data.loader.preview import LEGEND, sequence_lines
    from hdtrain.data.loader.stage import NO_TEXT
    from hdtrain.run.chain import resolve_chain
    from hdtrain.run.resume_plan import make_resume_plan
    from hdtrain.run.step_batch import find_batch
    from hdtrain.training.batches import stream_of
    from hdtrain.training.data_loading import stage_data

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a character
    chain = resolve_chain(options.overrides, options.config_dir, "prepared")
    if options.step is None:
        source, upcoming = chain.source, [config for config in make_resume_plan(chain.stages).to_run if config.steps]
        stages = [(config, stage_data(config, source)) for config in upcoming or chain.stages[-1:]]
        config, data = stages[0]
        stream = stream_of(
            data, config, source.checkpoint.manifest.progress.data if source and source.checkpoint else {}
        )
        count, title = 2 if count is None else count, f"The next sequences of {config.stage.name}"
    else:
        batch = find_batch(chain, options.step)
        config, data, stream, size = batch.config, batch.data, batch.stream, batch.config.train.global_batch
        stages, count = [(config, data)], size if count is None else min(count, size)
        when = "as it was trained" if batch.is_past else "by this command's keys"
        title = f"Step {options.step} of {config.stage.name}, {when}: {count:,} of its {size:,} sequences"
    for each, its_data in stages:
        print("\n".join(f"{each.stage.name}: {line}" for line in its_data.describe(most=None)))
    require(data.corpora or chain.stages[-1].data.source, NO_TEXT)
    if count:
        print(f"\n{title}. {LEGEND}\n")
    most = None if options.full else SHOWN_TOKENS
    for number in range(1, count + 1):
        name, (sample,) = stream.next_source(), stream.take(1)
        print("\n".join(sequence_lines(number, sample, name, data.tokenizer, most, pairs=config.data.pairs)))
