"""Writes one self-contained HTML page that says whether the streams beat the baseline, and what was forgotten."""

import argparse
import logging
from pathlib import Path

from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.errors import require
from hdtrain.files import write_whole

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run.dir, a stage folder or a sweep")
    parser.add_argument("--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s")
    parser.add_argument("--title", default="hdtrain report", metavar="TEXT", help="the heading of the page")


def run(options: argparse.Namespace) -> None:
    output = options.output / "report.html" if options.output.is_dir() else options.output
    # Also keeps a slip of the hand from replacing a run's own files.
    require(output.suffix.lower() in (".html", ".htm"), f"--output is {output}. Give a name that ends in .html.")

    from hdtrain.report.page import render
    from hdtrain.report.runs import by_kind, read_runs
    from hdtrain.trial.baseline import answers

    runs = read_runs([path.expanduser() for path in options.runs])
    verdict = "\n\n".join(_verdict(path.expanduser() / "trial.json") for path in options.runs).strip()
    if not verdict:
        for alike in by_kind(runs).values():
            if differences := recipe_differences([run.config for run in alike if run.config]):
                log.warning("The runs' recipes differ in %s.", listed_values(differences))
        if verdict := "\n".join(answers(runs)).strip():
            print(verdict)
    page = render(runs, options.title, verdict)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, page)
    log.info("Wrote %s, with %d run%s.", output, len(runs), "s" * (len(runs) > 1))


def _verdict(path: Path) -> str:
    if not path.is_file():
        return ""

    from hdtrain.hf.config import read_json
    from hdtrain.run.migrations import completed_verdict
    from hdtrain.trial.wording import in_words

    return "\n".join(in_words(completed_verdict(read_json(path))))
