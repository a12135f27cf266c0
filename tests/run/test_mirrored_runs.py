"""checkpoint.mirror through the commands, with a real S3 server."""

import shutil
import signal
from functools import partial

import pytest

from hdtrain.checkpoint.manifest import PIN
from hdtrain.checkpoint.mirror.store import MirrorStore
from hdtrain.config.compose import compose
from hdtrain.config.sweep import expand_sweep
from hdtrain.run import restore
from hdtrain.stored import open_model
from hdtrain.trial.arms import Design, make_arms
from tests.support.commands import hdtrain, python, refusal, small_run
from tests.support.processes import Ranks, wait_until
from tests.support.sabotage import EXPERT_BIAS, STEP, Before, assert_same_run, kill, names, send
from tests.support.store import use_environment

CHAIN = ("+stage=hd2", "train.steps=3", "checkpoint.every=1", *EXPERT_BIAS)
SHORT = ("+stage=hd1", "train.steps=1", *EXPERT_BIAS)


def whole(url):
    return [copy.name for copy in MirrorStore(url).copies() if copy.is_whole]


def test_a_lost_folder_is_restored_bitwise_in_a_chain_and_once_finished(tmp_path, corpus, bucket, monkeypatch):
    hdtrain("train", *small_run(tmp_path / "undisturbed", corpus, *CHAIN))
    run, url = tmp_path / "run", f"{bucket.url}/run"
    command = small_run(run, corpus, *CHAIN, f"checkpoint.mirror={url}")

    def stop_once_mirrored():
        wait_until(lambda: "hd2/step_0000001" in whole(url))
        send(signal.SIGUSR1)

    with monkeypatch.context() as patch:
        Before(STEP, 5, stop_once_mirrored)(patch.setattr)
        assert "Waiting for the mirror" not in hdtrain("train", *command).err
    shutil.rmtree(run)
    said = hdtrain("train", *command).err
    assert "hd2: resumes at step" in said and "is up to date, with hd2/step_0000003" in said
    assert_same_run(run, tmp_path / "undisturbed")

    shutil.rmtree(run)
    assert "would first be restored" in hdtrain("submit", *command, "cluster=cpu", "--dry-run").err
    assert not run.exists()
    assert "nothing to submit" in hdtrain("submit", *command, "cluster=cpu").err
    assert_same_run(run, tmp_path / "undisturbed")
    for record in ("expansion.json", "validation.jsonl"):
        assert (run / "hd2" / record).read_text() == (tmp_path / "undisturbed/hd2" / record).read_text()
    said = hdtrain(
        "train", *small_run(tmp_path / "branch", corpus, "+stage=hd4", "train.steps=0", f"init.checkpoint={url}/hd2")
    ).err
    assert "step_0000003" in said and names(tmp_path / "branch/hd4")


def test_a_store_that_fails_stops_only_a_run_with_no_checkpoint(tmp_path, corpus, bucket, proxy, monkeypatch):
    command, url = small_run(tmp_path / "run", corpus, *SHORT), f"{bucket.url}/run"
    mirrored = [*command, f"checkpoint.mirror={url}"]
    assert "no such bucket" in refusal("train", *command, "checkpoint.mirror=s3://absent/run")
    assert not bucket.fs.exists("absent")
    use_environment(monkeypatch, proxy.environment | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    said = refusal("train", *mirrored)
    assert "has no checkpoint" in said and "refuses access" in said
    hdtrain("train", *command)
    said = hdtrain("train", *mirrored, "train.steps=2").err
    assert "is behind" in said and "refuses access" in said and said.count("Warning") <= 3

    use_environment(monkeypatch, proxy.environment)
    with monkeypatch.context() as patch:
        patch.setattr(restore, "GLANCE_SECONDS", 0.1)
        proxy.refusing = True
        said = hdtrain("train", *mirrored, "train.steps=3", "checkpoint.mirror_wait_minutes=0.001").err
    assert "has not answered" in said and "is behind" in said and "step_0000003" in names(tmp_path / "run/hd1")
    proxy.refusing = False
    assert "is up to date" in hdtrain("train", *mirrored, "train.steps=3").err
    assert whole(url) == [f"hd1/step_000000{step}" for step in (1, 2, 3)]  # each was once the stage's end


def await_pin(folder):
    wait_until(lambda: any(folder.glob(f"*/*/{PIN}")))


@pytest.mark.long
def test_two_ranks_train_past_a_slow_store_and_a_kill_in_an_upload_loses_nothing(tmp_path, corpus, bucket, proxy):
    run, url, keys = tmp_path / "run", f"{bucket.url}/run", ("+stage=hd1", "train.steps=6", *CHAIN[2:])
    command = small_run(run, corpus, *keys, "checkpoint.keep=1", f"checkpoint.mirror={url}")
    Ranks(2, small_run(tmp_path / "undisturbed", corpus, *keys), tmp_path / "log").succeed()
    proxy.rate = 20_000
    hooks = [Before(STEP, 2, partial(await_pin, run)), Before(STEP, 6, kill)]
    assert set(Ranks(2, command, tmp_path / "log", hooks).wait()) == {-signal.SIGKILL}
    assert names(run / "hd1")[0] == "step_0000001" and "step_0000002" not in names(run / "hd1")
    proxy.rate = None
    assert not whole(url)
    assert "is up to date" in Ranks(2, command, tmp_path / "log").succeed()
    assert names(run / "hd1") == ["step_0000006"] and whole(url) == ["hd1/step_0000006"]
    assert not bucket.fs.find(f"{url}/hd1/step_0000001")
    shutil.rmtree(run)
    assert "Restored" in Ranks(2, command, tmp_path / "log").succeed()
    assert_same_run(run, tmp_path / "undisturbed")


def test_a_secret_in_the_url_is_neither_stored_nor_shown(tmp_path, corpus):
    mirror = f"file://{tmp_path}/mirror?signature=very-secret"
    outcome = hdtrain("train", *small_run(tmp_path / "run", corpus, *SHORT, f"checkpoint.mirror={mirror}"))
    assert "is up to date" in outcome.err and "very-secret" not in outcome.err + outcome.out
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_each_run_of_a_sweep_or_trial_has_its_own_mirror(tmp_path, corpus):
    command = small_run(tmp_path, corpus, "+stage=hd2", "train.steps=1", "checkpoint.mirror=s3://bucket/a/")
    swept = [compose(each).checkpoint.mirror for each in expand_sweep([*command, "train.seed=1,2"])]
    assert swept == ["s3://bucket/a/train.seed=1", "s3://bucket/a/train.seed=2"]
    arms = make_arms(Design(command, text="unread"))
    assert [arm.first.config.checkpoint.mirror for arm in arms] == ["s3://bucket/a/n1", "s3://bucket/a/n2"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("checkpoint.mirror={}/run/copy", "one lies in the other"),
        ("checkpoint.mirror=file://{}/run", "one lies in the other"),
        ("checkpoint.mirror={}", "one lies in the other"),
        ("checkpoint.mirror=nothing://{}", "knows no scheme"),
        ("stages.hd1.checkpoint.mirror={}/mirror", "a run has one checkpoint.mirror"),
    ],
)
def test_a_place_that_cannot_be_a_mirror_is_refused(override, words, tmp_path, corpus):
    assert words in refusal("train", *small_run(tmp_path / "run", corpus, *SHORT, override.format(tmp_path)))
    assert not any(tmp_path.iterdir())


def test_the_process_that_copies_imports_no_torch():
    python("-c", "import sys, hdtrain.checkpoint.mirror.__main__; assert 'torch' not in sys.modules")


def test_a_rollback_reaches_the_mirror_at_once_and_may_go_to_a_step_that_only_it_has(tmp_path, corpus):
    keys = ("+stage=hd1", "train.steps=3", "checkpoint.milestones=[1]", *EXPERT_BIAS)
    run, plain = tmp_path / "run", tmp_path / "plain"
    commands = small_run(plain, corpus, *keys), small_run(run, corpus, *keys, f"checkpoint.mirror={tmp_path}/mirror")
    for folder, command in zip((plain, run), commands, strict=True):
        hdtrain("train", *command)
        if folder == run:
            shutil.rmtree(run / "hd1/step_0000001")
        hdtrain("rollback", folder / "hd1", "--to", 1, "--skip", 2)
    assert open_model(f"{tmp_path}/mirror/hd1").checkpoint.manifest.progress.step == 1
    shutil.rmtree(run)
    for command in commands:
        assert "resumes at step 1" in hdtrain("train", *command).err
    assert_same_run(run, plain)
