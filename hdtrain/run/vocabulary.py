"""How far each stage's tables grow for the new tokens of its data.tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from hdtrain.checkpoint.manifest import DamagedCheckpoint, checkpoints, newest_manifest, stage_folder
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import cache_folder
from hdtrain.data.tokenizer import NO_TOKENIZER, load_tokenizer
from hdtrain.errors import require
from hdtrain.stored import StoredModel
from hdtrain.training.data_loading import check_extends


class Vocabulary(NamedTuple):
    least_rows: int = 0
    first_new_token: int | None = None

    def applied(self, config: Config) -> Config:
        model = replace(config.model, vocab=max(config.model.vocab, self.least_rows))
        return replace(config, model=model, chain=replace(config.chain, first_new_token=self.first_new_token))


def vocabularies(stages: Sequence[Config], source: StoredModel | None) -> Iterator[Vocabulary]:
    """A stage that has begun keeps its own. `source` is the run's newest checkpoint, or else its base."""
    begun = max((at + 1 for at, config in enumerate(stages) if source and source.is_of(config)), default=0)
    found = Vocabulary()
    for folder in map(stage_folder, stages[:begun]):
        with suppress(DamagedCheckpoint):
            if checkpoints(folder) and (saved := newest_manifest(folder).config).chain.first_new_token:
                found = Vocabulary(saved.model.vocab, saved.chain.first_new_token)
        yield found

    load = cache(lambda name: load_tokenizer(name, cache_folder(stages[-1])))
    names = {config.data.tokenizer for config in stages[begun:]}
    may_grow = names - {None, NO_TOKENIZER} and (source or len(names) > 1)
    old, owner = (source.tokenizer, source.name) if source and may_grow else (None, "")
    at_the_start = found
    for config in stages[begun:]:
        name, stage = config.data.tokenizer, config.stage.name
        if may_grow and name not in (None, NO_TOKENIZER):
            tokenizer = load(name)
            if old:
                check_extends(old, tokenizer, name, owner)
            if old and tokenizer.size > old.size:
                found = Vocabulary(tokenizer.size, found.first_new_token or min(old.size, config.model.vocab))
            old, owner = tokenizer, stage
        else:
            require(found == at_the_start, f"{owner} has new tokens, so give {stage} its data.tokenizer too.")
        yield found
