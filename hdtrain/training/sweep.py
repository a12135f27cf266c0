"""The runs of a sweep, one after another on the same ranks."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hdtrain.config.compose import compose
from hdtrain.errors import UserError
from hdtrain.training.agenda import make_agenda
from hdtrain.training.chain import Chain, resolve_chain
from hdtrain.training.run import check_stage, train
from hdtrain.training.saver import on_any_rank
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)


def train_sweep(commands: Sequence[Sequence[str]], config_dir: Path | None) -> None:
    """Every rank calls this. All runs are checked before the first begins."""
    chains = [_checked(command, config_dir) for command in commands]
    with StopRequest() as stop:
        for number, chain in enumerate(chains, 1):
            log.info("Run %d of %d: %s", number, len(chains), chain.stages[-1].run.dir)
            with _named(chain.stages[-1].run.dir):
                stopped = train(chain)
            if stopped or any(on_any_rank(stop.arrived())):
                log.info("The sweep stops here. The same command goes on with it.")
                return
    log.info("The sweep is done. Compare its runs with: hdtrain report %s", Path(chains[0].stages[-1].run.dir).parent)


def _checked(command: Sequence[str], config_dir: Path | None) -> Chain:
    with _named(compose(command, config_dir=config_dir).run.dir):
        chain = resolve_chain(command, config_dir)
        for config in make_agenda(chain.stages).to_run:
            check_stage(config, int(os.environ.get("WORLD_SIZE", 1)))
    return chain


@contextmanager
def _named(run_dir: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the run {Path(run_dir).name}: {error}") from error
