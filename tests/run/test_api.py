"""`hdtrain.train`, and the classes that extend it."""

import os
import re
import shutil
import threading
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas
import pytest
import torch

import hdtrain as api
from hdtrain.checkpoint.manifest import damage
from hdtrain.config.compose import compose
from hdtrain.data.loader.prefetch import Prefetcher
from hdtrain.torch_state import torch_restored
from tests.objectives.support import one_step
from tests.run.api_programs import failing, state_of_the_process
from tests.support import reference
from tests.support.commands import ROOT, SMALL, hdtrain, metrics, python, refusal, saved_tensors, small_run, torchrun
from tests.support.models import assert_same_tensors, random_samples
from tests.support.sabotage import assert_same_run, names

QUICK = [*SMALL, "+stage=hd2", "train.progressive=false", "train.steps=4", "model.layers=2", "model.mirror_layers=1"]


def test_a_notebooks_process_stays_as_it_was(tmp_path):
    said = python("-m", "tests.run.api_programs", "notebook", tmp_path).err
    assert "hd2: resumes at step 2 of 3" in said and "Warning" not in said


@pytest.mark.long
def test_it_runs_again_and_again_under_torchrun(tmp_path):
    torchrun(2, "-m", "tests.run.api_programs", "twice_on_ranks", tmp_path)
    assert all((tmp_path / f"{name}-{rank}").exists() for name in ("tp", "pp", "dp") for rank in (0, 1))


@pytest.mark.long
def test_ranks_catch_one_ranks_error_alike_and_go_on(tmp_path):
    torchrun(2, "-m", "tests.run.api_programs", "errors_on_ranks", tmp_path)
    assert_same_run(tmp_path / "disturbed", tmp_path / "whole")


def test_the_command_line_and_the_api_train_alike(tmp_path, corpus):
    hdtrain("train", *QUICK, f"run.dir={tmp_path}/command", f"data.train={corpus}")
    result = api.train([*QUICK, f"run.dir={tmp_path}/api"], data=corpus)
    assert (result.checkpoint, result.metrics) == (tmp_path / "api/hd2/step_0000004", metrics(tmp_path / "api/hd2"))
    assert_same_run(tmp_path / "api", tmp_path / "command")


class Weighted(api.DataSource):
    def sample(self, index, context):
        (sample,) = random_samples(index, 1, context.seq_len, 257)
        return replace(sample, fields={"weight": context.rng(index).randn(context.seq_len)})

    def validation(self, context):
        return [self.sample(1000 + index, context) for index in range(3)]


class SquaredSums(api.Objective):
    """Not linear in the log-probabilities, and divided by another count than that of the targets."""

    def count(self, sample):
        return len(sample.document_lengths)

    def loss(self, logprobs, batch):
        return batch.document_sums(logprobs * batch.fields["weight"]).square().sum()


@pytest.mark.parametrize("keys", [[], ["hd.supervise=all", "model.tied_head=true"]])
def test_an_objective_of_ones_own_has_the_gradient_of_its_formula(keys, tmp_path):
    run = [*SMALL, "+stage=hd2", "train.progressive=false", "train.micro_batch=2", *keys]
    run += ["model.layers=3", "model.mirror_layers=1", "hd.layout=[intra,local,full]"]
    line, gradients = one_step(tmp_path, *run, objective=SquaredSums(), data=Weighted())
    config, weights = compose(run), saved_tensors(tmp_path / "run/hd2").differentiable()
    total = balance = documents = 0
    for sample in (Weighted().sample(index, api.DataContext(config, None)) for index in range(4)):
        logprobs, imbalance, _ = reference.forward(config.model, config.hd, 2, weights, sample)
        parts = (logprobs[:, -1] * torch.from_numpy(sample.fields["weight"])).split(sample.lengths)
        total += sum(part.sum() ** 2 for part in parts)
        documents += (count := len(sample.lengths) - (not sample.real[-1]))
        balance += config.model.moe.balance_loss * imbalance * count
    ((total + balance) / documents).backward()
    assert line["loss"] == pytest.approx(total.item() / documents, rel=1e-5) and line["valid_objective"] > 0
    expected = {key: torch.zeros_like(each) if each.grad is None else each.grad for key, each in weights.items()}
    assert_same_tensors(gradients, expected, 1e-5)


def test_own_classes_resume_exactly_and_must_be_given_again(tmp_path):
    def train(name, **arguments):
        return api.train([*QUICK, f"run.dir={tmp_path}/{name}", "checkpoint.every=2"], **arguments)

    train("whole", objective=SquaredSums(), data=Weighted())
    shutil.rmtree(shutil.copytree(tmp_path / "whole", tmp_path / "resumed") / "hd2/step_0000004")
    for arguments in ({"objective": SquaredSums()}, {"data": Weighted()}):
        with pytest.raises(api.UserError, match="trains in another way"):
            train("resumed", **arguments)
    train("resumed", objective=SquaredSums(), data=Weighted())
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


class Recorder(api.Callback):
    def __init__(self, fail_at=None, stop_at=None):
        self.events, self.lines, self.fail_at, self.stop_at = [], [], fail_at, stop_at

    def on_stage_start(self):
        self.events.append(f"start {self.stage.config.stage.name} after {self.stage.step}")

    @contextmanager
    def during_step(self, step):
        yield
        self.events.append(f"during {step}")

    def on_step(self, metrics):
        self.lines.append(dict(metrics))
        if metrics["step"] == self.stop_at:
            self.stage.request_stop()
        if metrics["step"] == self.fail_at:
            raise KeyError("mine")
        metrics.clear()  # it is this callback's own

    def on_validation(self, metrics):
        self.events.append(f"validation {metrics['step']} {sorted(metrics)}")

    def on_save(self, checkpoint):
        assert damage(checkpoint) is None
        self.events.append(f"saved {checkpoint.name}")

    def on_stage_end(self, failed):
        self.events.append(f"end, failed: {failed}")


def test_callbacks_hear_of_everything_and_can_stop_a_run(tmp_path, corpus):
    run = [*QUICK, f"run.dir={tmp_path}", "checkpoint.every=1", "checkpoint.keep=1", "train.valid_every=3"]
    first, second = Recorder(stop_at=1), Recorder()
    assert not api.train(run, data=corpus, callbacks=[first]).finished
    assert first.events == ["start hd2 after 0", "during 1", "saved step_0000001", "end, failed: False"]
    assert api.train(run, data=corpus, callbacks=[second, Recorder()]).finished
    assert first.lines + second.lines == metrics(tmp_path / "hd2")
    assert (
        second.events[0] == "start hd2 after 1" and "validation 3 ['step', 'valid_bpb', 'valid_loss']" in second.events
    )
    assert [event for event in second.events if "saved" in event] == [f"saved step_000000{step}" for step in (2, 3, 4)]
    assert not hasattr(second, "stage")


def test_an_error_in_a_users_code_saves_the_run_and_reaches_the_caller(tmp_path, corpus):
    callback = Recorder(fail_at=2)
    with pytest.raises(KeyError, match="mine"):
        api.train([*QUICK, f"run.dir={tmp_path}/a"], data=corpus, callbacks=[callback])
    assert names(tmp_path / "a/hd2") == ["step_0000002"] and callback.events[-1] == "end, failed: True"

    class RunsDry(Weighted):
        def sample(self, index, context):
            if index == 12:
                raise IndexError(index)
            return super().sample(index, context)

    with pytest.raises(IndexError):
        api.train([*QUICK, f"run.dir={tmp_path}/b"], data=RunsDry())
    assert names(tmp_path / "b/hd2") == ["step_0000003"]


def test_an_objectives_error_in_validation_saves_the_steps_before_it(tmp_path):
    class Fails(SquaredSums):
        def loss(self, logprobs, batch):
            if not torch.is_grad_enabled():
                raise KeyError("mine")
            return super().loss(logprobs, batch)

    with pytest.raises(KeyError, match="mine"):
        api.train([*QUICK, f"run.dir={tmp_path}", "train.valid_every=2"], objective=Fails(), data=Weighted())
    assert names(tmp_path / "hd2") == ["step_0000002"] and metrics(tmp_path / "hd2")[-1]["valid_loss"] > 0


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("undisturbed")
    api.train([*QUICK, f"run.dir={folder}", "train.steps=7"], data=corpus)
    return folder


def test_whatever_ends_a_hook_saves_first_and_leaves_nothing_behind(tmp_path, corpus, undisturbed):
    class Swallows(api.Callback):
        def during_step(self, step):
            return suppress(BaseException)

    run, before = [*QUICK, f"run.dir={tmp_path}", "train.steps=7", "checkpoint.keep=9"], state_of_the_process()
    for hook, step, error, saved in [
        ("on_step", 1, SystemExit(0), 1),
        ("before_step", 3, KeyboardInterrupt(), 2),
        ("after_step", 3, type("Mine", (api.UserError,), {})("mine"), 3),
        ("in_forward", 5, StopIteration(), 4),
        ("on_stage_start", 4, GeneratorExit(), 4),
        ("on_validation", 7, SystemExit(3), 7),
    ]:
        with pytest.raises(BaseException) as raised:
            api.train(run, data=corpus, callbacks=[Swallows(), failing(hook, step, error)])
        assert raised.value is error and names(tmp_path / "hd2")[-1] == f"step_000000{saved}"
        assert state_of_the_process() == before
    assert_same_run(tmp_path, undisturbed)


def test_a_hook_may_call_hdtrain_and_leave_torch_changed(tmp_path, corpus, undisturbed, monkeypatch):
    class Meddles(api.Callback):
        def meddle(self, *unused):
            torch.set_default_dtype(torch.float64), torch.set_default_device("meta"), torch.set_grad_enabled(False)
            torch.set_autocast_enabled("cpu", True), torch.set_float32_matmul_precision("medium"), os.chdir("..")
            return nullcontext()

        on_stage_start = during_step = on_step = on_stage_end = meddle

        def on_save(self, checkpoint):
            with pytest.raises(api.UserError, match="Give check=False"):
                api.export(checkpoint, "checked")
            with pytest.raises(api.UserError, match="while this process trains"):
                api.train([*QUICK, "run.dir=nested"], data=corpus)
            api.export(checkpoint, "export", check=False, overwrite=True)
            assert api.load("export").score(["a text"]) == api.load(checkpoint).score(["a text"])

    monkeypatch.chdir(tmp_path)
    before = state_of_the_process()
    api.train([*QUICK, "run.dir=run", "train.steps=7", "checkpoint.every=4"], data=corpus, callbacks=[Meddles()])
    assert state_of_the_process() == before
    assert_same_run(tmp_path / "run", undisturbed)


@contextmanager
def set_to(setter, value, plain):
    setter(value)
    try:
        yield
    finally:
        setter(plain)


@pytest.mark.long
def test_the_callers_settings_change_no_result_and_stay(tmp_path, corpus, undisturbed):
    def uses(run, export):
        model = api.load(run / "hd2")
        api.export(run / "hd2", export)
        sampled = model.generate(["a text"], max_new_tokens=8, temperature=1, seed=0)
        assert not any(weight.is_inference() for weight in model.module.parameters())
        return model.score(["a text"]), sampled, (export / "model.safetensors").read_bytes()

    expected = uses(undisturbed, tmp_path / "plain")
    first = [torch.no_grad, partial(torch.autocast, "cpu"), partial(torch.device, "meta")]
    first += [partial(set_to, torch.set_default_dtype, torch.bfloat16, torch.float32)]
    first += [partial(set_to, partial(setattr, torch.backends, "fp32_precision"), "tf32", "none")]
    second = [torch.inference_mode, partial(np.errstate, all="raise")]
    second += [partial(set_to, torch.set_default_device, "meta", None)]
    second += [partial(set_to, torch.set_float32_matmul_precision, "medium", "highest")]
    for name, settings in {"first": first, "second": second}.items():
        with torch_restored(), ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            before = state_of_the_process()
            api.train([*QUICK, f"run.dir={tmp_path / name}", "train.steps=7"], data=corpus)
            assert uses(tmp_path / name, tmp_path / f"{name}-export") == expected
            assert state_of_the_process() == before
        assert_same_run(tmp_path / name, undisturbed)


class Configurable(SquaredSums):
    gamma = 2

    @classmethod
    def from_config(cls, config):
        raise NotImplementedError


class Unvalidated(api.DataSource):
    sample = Weighted.sample


def test_a_key_that_would_have_no_effect_is_refused(tmp_path, undisturbed):
    (tmp_path / "lion.py").write_text(LION)
    run = [*QUICK, f"run.dir={tmp_path}", f"train.reference={undisturbed}/hd2"]
    for key, arguments in [
        ("dpo.beta=0.5", {"objective": api.DPO()}),
        ("dpo.beta=0.1", {"objective": api.DPO(0.5)}),
        ("stages.hd2.dpo.beta=0.5", {"objective": api.DPO()}),
        ("distill.temperature=2.0", {"objective": api.DPO()}),
        ("custom.gamma=1", {"objective": Configurable(), "callbacks": [Recorder()]}),
        ("custom.gamma=1", {"objective": SquaredSums(), "data": ["a text"]}),
        ("data.text_field=content", {}),
        ("data.skip_bad_records=True", {}),
        ("data.valid_fraction=0.2", {"data": Unvalidated()}),
    ]:
        keys = run if isinstance(arguments.get("objective"), api.DPO) else run[:-1]
        with pytest.raises(api.UserError, match=f"^{key.removeprefix('stages.hd2.')} would have no effect"):
            api.train([*keys, key], **{"data": Weighted()} | arguments)
    for keys, arguments, message in [
        (["stages.hd2.train.objective=dpo"], {"objective": SquaredSums()}, "Give either stages.hd2.train.objective"),
        ([f"data.source={__name__}:Weighted", "data.train=a.jsonl"], {}, "data.train=a.jsonl would have no effect"),
        ([f"optim.name={tmp_path}/lion.py:Lion", "optim.muon_momentum=0.5"], {"data": Weighted()}, "is not Muon"),
    ]:
        with pytest.raises(api.UserError, match=message):
            api.train([*run[:-1], *keys], **arguments)
    agreeing = [*run[:-1], "train.steps=0", "custom.gamma=2", "custom.other=1"]
    assert api.train(agreeing, objective=Configurable(), data=Weighted()).finished


def test_the_next_batch_is_read_meanwhile_and_the_position_is_that_of_this_one():
    class Stream:
        def __init__(self):
            self.taken, self.second = 0, threading.Event()

        def take(self, *share):
            self.taken += 1
            if self.taken == 2:
                self.second.set()
            return [self.taken]

        def position(self):
            return self.taken

    batches = Prefetcher(stream := Stream(), 1, 0, 1)
    assert batches.take(is_last=False) == ([1], 1) and stream.second.wait(60)
    assert batches.take(is_last=True) == ([2], 2)
    batches.close()
    assert stream.taken == 2


def objective_with(loss, **attributes):
    return type("Mine", (api.Objective,), {"loss": lambda self, logprobs, batch: loss(logprobs), **attributes})()


def source_with(sample):
    return type("Mine", (api.DataSource,), {"sample": lambda self, index, context: sample})()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": SquaredSums}, "Give an instance of a subclass of hdtrain.Objective"),
        ({"callbacks": [print]}, "Give instances of subclasses of hdtrain.Callback"),
        ({"data": Weighted}, "Give an instance of a hdtrain.DataSource"),
        ({"data": pandas.DataFrame({"text": ["a"]})}, "`data` is a DataFrame"),
        ({"data": [{"text": object()}]}, "Record 1 of `data` cannot be written as JSON"),
        ({"objective": objective_with(lambda x: -x)}, r"loss from Mine.loss must be one tensor of shape \[\]"),
        ({"objective": objective_with(lambda x: x.sum().detach())}, "does not depend on `logprobs`"),
        ({"objective": objective_with(lambda x: {"loss": x.sum(), "more": x.sum()})}, "what `metrics` lists"),
        ({"data": source_with([1, 2])}, r"Mine.sample\(0\) gave list, not a Sample"),
        ({"data": source_with(api.pack([[1, 2]], 31))}, "not a NumPy array of data.seq_len=32"),
        ({"data": source_with(api.pack([np.array([1, 257])], 32))}, "the id 257, outside the vocabulary"),
    ],
)
def test_mistakes_in_the_arguments(arguments, message, tmp_path, corpus):
    with pytest.raises(api.UserError, match=message):
        api.train([*QUICK, f"run.dir={tmp_path}"], **{"data": corpus} | arguments)


def test_mistakes_in_the_name_of_a_class(tmp_path, corpus):
    for override, message in {
        "train.objective=focal": "Give next_token, distill, dpo, FILE.py:CLASS or MODULE:CLASS",
        "train.objective=nowhere.py:Loss": "names nowhere.py, but there is no such file",
        f"train.objective={ROOT}/examples/custom_loss.py:Focal": "has no attribute 'Focal'",
        "data.source=json:JSONDecoder": "is no subclass of hdtrain.DataSource",
        "train.callbacks=[no_such_module:Mine]": "No module named 'no_such_module'",
    }.items():
        assert message in refusal(
            "train", "+stage=hd1", *small_run(tmp_path / "run", corpus, "train.steps=1", override)
        )
    assert not (tmp_path / "run").exists()


def test_the_examples_are_short_and_work_by_their_keys(tmp_path):
    """test_install.py runs them as scripts, on an installed wheel."""
    assert all(
        len(path.read_text().splitlines()) < 40 for path in (ROOT / "examples").glob("*.py") if path.stem != "grpo"
    )
    examples = os.path.relpath(ROOT / "examples")
    run = [*QUICK, f"run.dir={tmp_path}", "train.steps=9", "train.valid_every=1", "optim.lr=0", "custom.gamma=0"]
    run += [f"train.objective={examples}/custom_loss.py:FocalLoss", f"data.source={examples}/data_source.py:Sums"]
    assert re.search(r"\d⟦\d*\+\d+=\d+", hdtrain("preview", *run).out)
    outcome = hdtrain("train", *run, f"train.callbacks=[{examples}/callback.py:EarlyStopping]")
    assert "step_0000003 is complete" in outcome.out and "Stopped" in outcome.err
    assert all(line["loss"] == pytest.approx(line["objective/next_token"]) for line in metrics(tmp_path / "hd2"))


LION = """
import hdtrain

class Lion(hdtrain.UpdateRule):
    state_names = ("momentum",)

    def step(self, shards, lr):
        for shard in shards:
            shard.master.mul_(1 - lr * self.optim.weight_decay)
            shard.master.sub_(shard.state["momentum"].lerp(shard.master.grad, 0.1).sign(), alpha=lr)
            shard.state["momentum"].lerp_(shard.master.grad, 0.01)
"""


def test_an_update_rule_of_ones_own(tmp_path, corpus):
    (tmp_path / "lion.py").write_text(LION)
    assert LION.partition("\n\n")[2] in (ROOT / "docs/reference/python-api.md").read_text()
    run = [*QUICK, f"data.train={corpus}", f"optim.name={tmp_path}/lion.py:Lion", "optim.weight_decay=0"]
    run += ["optim.lr=0.01", "optim.warmup=0", "optim.final_lr_factor=1", "checkpoint.every=1", "checkpoint.keep=4"]
    api.train([*run, f"run.dir={tmp_path}/whole"])
    before, after = (saved_tensors(tmp_path / f"whole/hd2/step_000000{step}")["layers.0.q"] for step in (3, 4))
    torch.testing.assert_close((after - before).abs(), torch.full_like(after, 0.01))
    shutil.rmtree(shutil.copytree(tmp_path / "whole", tmp_path / "resumed") / "hd2/step_0000004")
    api.train([*run, f"run.dir={tmp_path}/resumed"])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
