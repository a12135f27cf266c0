"""Whether a finished stage still is the model that its command describes. Its keys are compared elsewhere."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from hdtrain.checkpoint.manifest import Manifest, checkpoints, newest_manifest, stage_folder
from hdtrain.config.schema import Config
from hdtrain.data.loader.source_reader import SourceReader, cache_folder
from hdtrain.data.loader.stage import stage_sources
from hdtrain.data.read.records import BUILTIN
from hdtrain.errors import UserError, require
from hdtrain.run.chain import Chain
from hdtrain.run.resume_plan import ResumePlan
from hdtrain.stored import open_checkpoint, open_model
from hdtrain.training.data_loading import read_earlier, stage_tokenizer
from hdtrain.training.plugins import BY_KEYS, Plugins


def check_finished_work(chain: Chain, resume_plan: ResumePlan, plugins: Plugins = BY_KEYS) -> None:
    """An input that is gone cannot be compared, and passes: a run outlives its base and its text."""
    begun = [config for config in chain.stages if checkpoints(stage_folder(config))]
    if not begun or begun[-1] in resume_plan.to_run:
        return
    # An earlier stage on the same text is left out: that may have changed while a later one was unfinished.
    by_text = {repr(config.data.train): config for config in begun}
    for config in begun[-1:] if resume_plan.to_run else by_text.values():
        saved = newest_manifest(stage_folder(config))
        changed = _changed_text(config, saved)
        if not resume_plan.to_run:
            changed = changed or _changed_reference(config, saved, plugins)
            changed = changed or (_changed_base(chain, saved) if config is begun[-1] else None)
        require(
            not changed,
            f"{stage_folder(config)} is finished, but {changed} since it was trained. Choose a new run.dir to train "
            "again, or put back what it was trained with.",
        )


def _changed_text(config: Config, saved: Manifest) -> str | None:
    # The demo text is that of whichever Python runs.
    if not saved.progress.step or config.data.train != saved.config.data.train or config.data.train == BUILTIN:
        return None
    if read_earlier(saved.config):  # today's reading of the same records may give other tokens
        return None
    try:
        sources = stage_sources(saved.config)[0]
    except UserError:
        return None
    tokenizer = stage_tokenizer(saved.config, open_checkpoint(checkpoints(stage_folder(config))[-1]))
    with TemporaryDirectory() as scratch:
        cache = cache_folder(config) if os.access(cache_folder(config), os.W_OK) else Path(scratch)
        reader = SourceReader(saved.config, tokenizer, cache)
        today = {reader.open(source).fingerprint: source.name for source in sources}
    then = saved.progress.text or saved.progress.data["sources"]  # the second also has those of earlier stages
    if new := [name for fingerprint, name in today.items() if fingerprint not in then]:
        return f"the text of data.train ({new[0]}) has changed"
    return "data.train has lost a source" if set(saved.progress.text or ()) - set(today) else None


def _changed_base(chain: Chain, saved: Manifest) -> str | None:
    then = saved.progress.base or (chain.origin and chain.origin.fingerprint)
    if not (then and chain.origin):
        return None
    try:
        today = open_model(chain.origin.name, cache_folder(chain.stages[-1])).fingerprint()
    except UserError:
        return None
    return f"the weights of init.checkpoint ({chain.origin.name}) have changed" if today != then else None


def _changed_reference(config: Config, saved: Manifest, plugins: Plugins) -> str | None:
    try:
        reference = plugins.reference_model(config) if saved.progress.reference else None
        is_same = reference is None or reference.stored.fingerprint() == saved.progress.reference
    except UserError:
        return None
    return None if is_same else f"the weights of {reference} have changed"
