"""The harness's tasks for a model that it cannot call: their requests as tokens, and their metrics from the answers."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, require
from hdtrain.hf.tokens import transformers_tokenizer
from hdtrain.inference.comparison import Results
from hdtrain.inference.harness import TaskList
from hdtrain.patching import replaced

Answer = tuple[float, bool]  # a log-probability, and whether greedy decoding gives the continuation
Window = tuple[list[int], list[int]]  # an input, and the targets of its last positions


@contextmanager
def _generators_restored() -> Iterator[None]:
    """The harness seeds them, and draws from them."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


class LikelihoodTasks:
    """It reads their data and builds their requests once."""

    @_generators_restored()
    def __init__(self, names: Sequence[str], include_path: Path | None, limit: int | None) -> None:
        self._tasks, self._limit = TaskList(names, include_path, "eval.include_path"), limit
        from lm_eval.api import task as api

        load = cache(partial(self._tasks.manager.load, list(self._tasks.names)))
        self._tasks.manager.load = lambda names: load()
        download = _checked(api.ConfigurableTask.download)
        with replaced(api, "tqdm", lambda items, **unused: items), replaced(api.ConfigurableTask, "download", download):
            self._evaluate(lambda request: (-1.0, False))  # so a metric that cannot be computed fails now
        self._requests = [request for task in load()["tasks"].values() for request in task.instances]
        for task in load()["tasks"].values():
            items = list(islice(task.eval_docs, limit))
            task.test_docs = task.validation_docs = lambda items=items: list(map(dict, items))
            task.build_all_requests = lambda **unused: None

    def windows(self, tokenizer: Tokenizer, context: int) -> Iterator[list[Window]]:
        """Of each request, as the harness would hand them to a model that sees `context` tokens."""
        from lm_eval.models.huggingface import HFLM

        class Recorder(HFLM):
            def _loglikelihood_tokens(self, requests: list[Any], **unused: Any) -> list[Answer]:
                pairs.extend(request[1:] for request in requests)
                return [(0.0, False)] * len(requests)

        no_model = SimpleNamespace(device="cpu", config=None)
        recorder = Recorder(no_model, tokenizer=transformers_tokenizer(tokenizer), backend="causal", max_length=context)
        recorder.tokenizer.model_max_length = 2**62  # it would warn of inputs that are about to be cut
        recorder.tok_encode = lru_cache(4)(recorder.tok_encode)  # an item's choices repeat its context
        for request in self._requests:
            pairs: list[Window] = []
            getattr(recorder, request.request_type)([request], disable_tqdm=True)
            for given, answer in pairs:
                require(
                    given and 0 < len(answer) <= context,
                    f"item {request.doc_id} of {request.task_name} has a question of {len(given)} tokens and an answer "
                    f"of {len(answer)}. Neither may be empty, and the answer must fit the context of {context}.",
                )
            yield [((given + answer)[-context - 1 : -1], answer) for given, answer in pairs]

    @_generators_restored()
    def results(self, answers: Sequence[Answer]) -> Results:
        """`answers` are in the order of `windows`."""
        for request in self._requests:
            request.resps = []
        by_request = dict(zip(map(id, self._requests), answers, strict=True))
        return self._evaluate(lambda request: by_request[id(request)])

    def _evaluate(self, answer: Callable[[Any], Answer]) -> Results:
        """Without standard errors, for some of which the harness would fork."""
        from lm_eval.api.model import LM

        class Answering(LM):
            def loglikelihood(self, requests: list[Any]) -> list[Answer]:
                return list(map(answer, requests))

            def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
                return [answer(request)[0] for request in requests]

            def generate_until(self, requests: list[Any]) -> list[str]:
                raise _generates(requests[0].task_name)

        return self._tasks.evaluate(Answering(), limit=self._limit, bootstrap_iters=0, torch_random_seed=None)


def _generates(name: str) -> UserError:
    return UserError(f"{name} generates text, and a run only scores likelihoods. Leave it to hdtrain eval --tasks.")


def _checked(download: Any) -> Any:
    def checked(task: Any, *arguments: Any, **options: Any) -> None:
        if task.OUTPUT_TYPE == "generate_until":
            raise _generates(task.config.task)
        try:
            download(task, *arguments, **options)
        except Exception as error:  # each source of data fails in its own way
            raise UserError(
                f"the data of {task.config.task} cannot be read: {' '.join(str(error).split()).rstrip('.')}. Mend the "
                "path in its task file, or fill the cache of `datasets` (HF_HOME) on a machine that reaches the hub."
            ) from error

    return checked
