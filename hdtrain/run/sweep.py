"""The runs of a sweep, one after another on the same ranks."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from hdtrain.config.compose import compose
from hdtrain.config.overrides import key_of
from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.errors import prefixed
from hdtrain.run.chain import Chain, resolve_chain
from hdtrain.run.restore import restore_together
from hdtrain.run.resume_plan import make_resume_plan
from hdtrain.run.runner import checked_draft, checked_resume_plan, train_chain
from hdtrain.training.guard import Diverged, recorded_divergence
from hdtrain.training.saver import on_any_rank
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)


def train_sweep(commands: Sequence[Sequence[str]], config_dir: Path | None) -> bool:
    """Returns whether it is done."""
    restore_together([compose(command, config_dir=config_dir) for command in commands])
    warn_of_unswept_differences(commands, config_dir)
    if finished := train_runs(commands, config_dir):
        root = Path(compose(commands[0], config_dir=config_dir).run.dir).parent
        log.info("The sweep is done. Compare its runs with: hdtrain report %s", root)
    return finished


def warn_of_unswept_differences(commands: Sequence[Sequence[str]], config_dir: Path | None) -> None:
    """Each stage file has its own learning rate and budget, which a sweep over stages would silently compare too."""
    alike: dict[tuple[str, ...], list[Config]] = {}
    for command in commands:
        with _named(compose(command, config_dir=config_dir).run.dir):
            others = tuple(override for override in command if key_of(override) not in ("stage", "run.dir"))
            alike.setdefault(others, []).append(resolve_chain(command, config_dir).stages[-1])
    if differences := next(filter(None, map(recipe_differences, alike.values())), None):
        log.warning(
            "The stages of this sweep also differ in %s. To compare numbers of streams, use hdtrain trial.",
            listed_values(differences),
        )


def is_finished(config: Config) -> bool:
    return not make_resume_plan([config]).to_run


def train_runs(commands: Sequence[Sequence[str]], config_dir: Path | None, *, past_divergence: bool = False) -> bool:
    """Every rank calls this. All runs are checked before the first begins. Returns whether none was asked to stop."""
    drafts, chains = [], []
    for command in commands:  # before any text is tokenised
        with _named(compose(command, config_dir=config_dir).run.dir):
            drafts.append(checked_draft(command, config_dir))
    for draft in drafts:
        with _named(draft.drafts[-1].config.run.dir):
            chains.append(draft.resolve("prepared"))
            checked_resume_plan(chains[-1])
    with StopRequest() as stop, world.joined(chains[0].stages[-1].parallel.timeout_minutes):
        for number, chain in enumerate(chains, 1):
            log.info("Run %d of %d: %s", number, len(chains), chain.stages[-1].run.dir)
            with _named(chain.stages[-1].run.dir):
                stopped = _train_unless_diverged(chain) if past_divergence else train_chain(chain).was_asked_to_stop
            if stopped or any(on_any_rank(stop.arrived())):
                log.info("The sweep stops here. The same command goes on with it.")
                return False
    return True


def _train_unless_diverged(chain: Chain) -> bool:
    if not world.on_first_rank(lambda: recorded_divergence(*chain.stages)):
        with suppress(Diverged):
            return train_chain(chain).was_asked_to_stop
    log.warning("%s diverged, so it is left: %s.", chain.stages[-1].run.dir, recorded_divergence(*chain.stages))
    return False


def _named(run_dir: str) -> AbstractContextManager[None]:
    return prefixed(f"In the run {Path(run_dir).name}")
