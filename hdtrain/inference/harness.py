"""Tasks of lm-evaluation-harness, on a model in memory."""

import difflib
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from hdtrain.config.kernels import AUTO, KernelChoice
from hdtrain.errors import UserError, require
from hdtrain.hf.export_config import inference_plan
from hdtrain.inference.comparison import Results
from hdtrain.inference.model import Model
from hdtrain.inference.prompts import chat_encoder
from hdtrain.patching import replaced
from hdtrain.stored import StoredModel

log = logging.getLogger(__name__)


class TaskList:
    """What the names and patterns stand for. `path_key` is what the user calls `include_path`."""

    def __init__(self, tasks: Sequence[str], include_path: Path | None, path_key: str) -> None:
        # Else `datasets` reports every load, of local files too, to a download counter.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        try:
            from lm_eval.models.huggingface import HFLM  # noqa: F401
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise UserError(f"Tasks need the extra `eval` of hdtrain: pip install 'lm-eval[hf]' ({error}).") from error
        # It warns of every model that it did not load itself.
        logging.getLogger("lm_eval.models.huggingface").setLevel(logging.ERROR)

        require(include_path is None or include_path.is_dir(), f"{path_key}: there is no folder {include_path}.")
        own = include_path and str(include_path)
        self.manager = TaskManager(include_path=own, include_defaults=False)
        if not set(tasks) <= set(self.manager.all_subtasks):
            self.manager = TaskManager(include_path=own)  # reads thousands of files
        self.names: list[str] = []
        for task in tasks:
            found = self.manager.match_tasks([task])
            if not found:
                near = difflib.get_close_matches(task, self.manager.all_tasks)
                hint = f"Did you mean {', '.join(near)}?" if near else f"Name the folder of your own with {path_key}."
                raise UserError(f"The harness has no task {task}. {hint}")
            self.names += [name for name in found if name not in self.names]

    def evaluate(self, model: Any, **settings: Any) -> Results:
        """A group stands for its members."""
        from lm_eval import evaluator

        # Nothing reads its notes on the machine, for which it would run pip, and git, which prints "fatal: …".
        no_commit, no_packages = (
            replaced(evaluator, name, lambda *unused: None) for name in ("get_git_commit_hash", "add_env_info")
        )
        try:
            with no_commit, no_packages, redirect_stdout(sys.stderr):
                report = evaluator.simple_evaluate(
                    model, tasks=list(self.names), task_manager=self.manager, log_samples=False, **settings
                )
        except (ValueError, OSError) as error:  # how it reports a task that is unsafe, malformed or out of reach
            raise UserError(f"The harness failed: {' '.join(str(error).split())}") from error
        results = {task: _metrics(values) for task, values in report["results"].items()}
        members = {
            member
            for group, names in report.get("group_subtasks", {}).items()
            if results.get(group)
            for member in names
        }
        return {task: values for task, values in results.items() if values and task not in members}


class TaskSuite:
    """Checks tasks and models at once, so that a mistake is reported before any model loads."""

    def __init__(
        self,
        tasks: Sequence[str],
        models: Sequence[StoredModel],
        include_path: Path | None,
        *,
        batch_size: int,
        fewshot: int | None,
        limit: int | None,
        chat: bool,
        context: int | None,
    ) -> None:
        self.model_settings = {"backend": "causal", "batch_size": batch_size, "max_length": context}
        self.task_settings = {"num_fewshot": fewshot, "limit": limit, "apply_chat_template": chat}
        for stored in models:
            inference_plan(stored.model, stored.hd, stored.streams)
            require(stored.tokenizer, f"{stored.name} has no tokenizer, so it cannot read the text of a task.")
            if chat:
                chat_encoder(stored)
        self.tasks = TaskList(tasks, include_path, "--include-path")

    def run(self, stored: StoredModel, kernels: KernelChoice = AUTO) -> Results:
        from lm_eval.models.huggingface import HFLM

        class InMemory(HFLM):
            def get_model_info(self) -> dict[str, Any]:
                return {}  # the harness would ask the hub

        log.info("%s: running %s", stored.name, ", ".join(self.tasks.names))
        model = Model(stored, kernels=kernels)
        wrapped = InMemory(model.module, tokenizer=model.tokenizer, **self.model_settings)
        return self.tasks.evaluate(wrapped, **self.task_settings)


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """The harness's keys are `metric,filter`."""
    numbers = {key: value for key, value in values.items() if "," in key and isinstance(value, int | float)}
    return {key.removesuffix(",none"): float(value) for key, value in numbers.items()}
