"""What a run has settled so far, by the checkpoints of its stages."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hdtrain.checkpoint.manifest import DamagedCheckpoint, Manifest, checkpoints, newest_manifest, stage_folder
from hdtrain.config.schema import ChainConfig, Config
from hdtrain.run.migrations import stored_chain


@dataclass(frozen=True)
class History:
    saved: dict[str, Manifest]  # the newest of each stage that has one, in the chain's order
    chain: ChainConfig  # as the last of those planned it
    is_binding: bool  # whether the command keeps what the run chose

    @classmethod
    def read(cls, stages: Sequence[Config], *, only_expands: bool) -> "History":
        """A run that has taken no step binds only a command that takes none either."""
        begun = [stage_folder(config) for config in stages if checkpoints(stage_folder(config))]
        if not begun:
            return cls({}, ChainConfig(), False)
        saved = {}
        for folder in begun[:-1]:
            with suppress(DamagedCheckpoint):  # only the last is needed
                saved[folder.name] = newest_manifest(folder)
        saved[begun[-1].name] = newest = newest_manifest(begun[-1])
        return cls(saved, stored_chain(saved), only_expands or newest.config.chain_steps > 0)

    @property
    def newest(self) -> Manifest:
        """Of a run that has begun."""
        return next(reversed(self.saved.values()))

    @property
    def defaults(self) -> dict[str, Any]:
        """For the open keys of the stages to come."""
        return self.chain.defaults | {"data.train": self.newest.config.data.train}

    @property
    def kept(self) -> dict[str, Config]:
        """The stages whose open keys stay as they were saved."""
        return {name: saved.config for name, saved in self.saved.items() if self.is_binding}

    @property
    def planned_tokens(self) -> dict[str, float]:
        """Unrounded where a checkpoint has them, as later stages scale with them."""
        rounded = {name: tokens for name, (_, tokens) in self._planned.items() if self.is_binding}
        return rounded | {name: config.stage.tokens for name, config in self.kept.items() if config.train.steps is None}

    def past(self, target: Config) -> dict[str, tuple[int, float]]:
        """The steps and tokens of the stages that will not run again."""
        if not self.saved:
            return {}
        names, name = list(self.chain.steps), self.newest.config.stage.name
        is_closed = self.newest.finished and name not in (target.run.until, target.stage.name)
        return {each: self._planned[each] for each in names[: names.index(name) + is_closed]}

    def from_newest(self, stages: Sequence[Config]) -> Sequence[Config]:
        """Without the stages before the one that the run has reached."""
        names = [config.stage.name for config in stages]
        return stages[names.index(self.newest.config.stage.name) :] if self.saved else stages

    @property
    def _planned(self) -> dict[str, tuple[int, float]]:
        configs = {name: saved.config for name, saved in self.saved.items()}
        own = {name: (config.steps, config.steps * config.step_tokens) for name, config in configs.items()}
        return own | {name: (steps, self.chain.tokens[name]) for name, steps in self.chain.steps.items()}
