"""The mirror's rules, on checkpoints of a few bytes. tests/run/test_mirrored_runs.py has real runs."""

import logging
import os
import shutil
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from hdtrain.checkpoint.manifest import MANIFEST, PIN, Manifest, Progress, checkpoint_name, checksum, damage
from hdtrain.checkpoint.mirror.__main__ import Service
from hdtrain.checkpoint.mirror.copier import Copier
from hdtrain.checkpoint.mirror.store import MirrorStore
from hdtrain.checkpoint.rollbacks import Rollback, read_rollbacks, write_rollbacks
from hdtrain.config.durability import CheckpointConfig
from hdtrain.config.schema import Config, RunConfig, StageConfig, TrainConfig
from hdtrain.errors import UserError
from hdtrain.run import mirroring
from hdtrain.run.restore import restore
from tests.support.commands import file_stamps
from tests.support.processes import wait_until
from tests.support.sabotage import flip_a_byte, names

STEPS = 100


class Run:
    def __init__(self, folder, mirror, **policy):
        self.folder, self.mirror = folder, mirror
        policy = CheckpointConfig(mirror=str(mirror), **policy)
        self.config = Config(run=RunConfig(str(folder)), train=TrainConfig(steps=STEPS), checkpoint=policy)

    def save(self, step, streams=1, frozen=None, size=8, **progress):
        path = self.folder / f"hd{streams}" / checkpoint_name(step)
        (path / "tokenizer").mkdir(parents=True)
        files = {"__0_0.distcp": os.urandom(size), "__1_0.distcp": os.urandom(8), "tokenizer/tokenizer.json": b"{}"}
        for name, content in (files := files | ({"frozen_0.distcp": frozen} if frozen else {})).items():
            (path / name).write_bytes(content)
        config = replace(self.config, stage=StageConfig(f"hd{streams}", streams))
        progress = Progress(step, total_tokens=STEPS * (streams - 1) + step, **progress)
        Manifest(config, "fp32", progress, {name: checksum(path / name) for name in files}).write(path)
        (path.parent / "metrics.jsonl").write_text(f'{{"step": {step}}}\n')
        return path

    def copier(self):
        return Copier(self.folder, str(self.mirror))

    def catch_up(self):
        copier = self.copier()
        while copier.copy_next():
            pass

    def mirrored(self, *steps, **options):
        for step in steps:
            self.save(step, **options)
            self.catch_up()

    def whole(self):
        return [copy.step for copy in MirrorStore(str(self.mirror)).copies() if copy.is_whole]

    def restored(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        restore([self.config])
        found = sorted(self.folder.glob("hd*/step_*"))
        assert not any(map(damage, found))
        return [str(path.relative_to(self.folder)) for path in found]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run", tmp_path / "mirror")


def test_it_keeps_what_the_run_would_and_every_file_that_is_not_ours(tmp_path):
    run = Run(tmp_path / "run", tmp_path / "mirror", milestones=[2])
    run.mirrored(1)
    (notes := run.mirror / "hd1/step_0000001/notes.txt").write_text("mine")
    for step in range(2, 8):
        run.mirrored(step, seconds=3600.0 * (step - 2))
    assert run.whole() == [2, 3, 6, 7]  # a milestone, the one from before the night, and the newest two
    assert list(notes.parent.iterdir()) == [notes] and not (run.mirror / "hd1/step_0000004").exists()
    # A restored folder has only the newest, which costs the mirror nothing.
    assert run.restored() == ["hd1/step_0000007"]
    run.catch_up()
    assert run.whole() == [2, 3, 6, 7]


def test_a_slow_store_gets_the_newest_and_the_milestones_in_turn(tmp_path):
    run = Run(tmp_path / "run", tmp_path / "mirror", milestones=[1, 2])
    copier, seen = run.copier(), []
    for saves in ([1, 2, 3, 4], [5, 6], [7, 8], [9], []):
        for step in saves:
            run.save(step)
        assert copier.copy_next()
        seen += set(run.whole()) - set(seen)
    assert seen == [4, 2, 8, 1, 9] and not copier.copy_next()


def test_a_copy_that_was_cut_short_does_not_count_and_is_completed_first(run, monkeypatch):
    run.mirrored(1)
    begun, upload, sent = run.save(2), MirrorStore.upload, []

    def failing(store, source, name):
        if source.name == "__1_0.distcp" and not (run.folder / "hd1/step_0000003").exists():
            raise OSError("cut")
        sent.append(name)
        upload(store, source, name)

    monkeypatch.setattr(MirrorStore, "upload", failing)
    with pytest.raises(OSError, match="cut"):
        run.catch_up()
    assert run.whole() == [1] and (begun / PIN).exists() and not (run.mirror / "hd1" / begun.name / MANIFEST).exists()
    run.save(3)
    assert run.copier().copy_next() and run.whole() == [1, 2] and len(sent) == len(set(sent)) == 3
    run.catch_up()
    assert run.whole() == [2, 3] and not list(run.folder.rglob(PIN))


def test_a_checkpoint_that_was_pinned_while_its_stage_ended_is_pruned_then(tmp_path):
    run = Run(tmp_path / "run", tmp_path / "mirror", keep=1)
    (run.save(1) / PIN).touch()
    run.save(STEPS)
    run.catch_up()
    assert names(run.folder / "hd1") == names(run.mirror / "hd1") == [checkpoint_name(STEPS)]


def test_so_is_one_whose_stage_ends_while_the_store_is_asked(tmp_path, monkeypatch):
    run = Run(tmp_path / "run", tmp_path / "mirror", keep=1)
    run.mirrored(1, 2)
    (run.folder / "hd1/step_0000001" / PIN).touch()
    copier, follow = run.copier(), Copier.follow
    with monkeypatch.context() as patched:
        patched.setattr(Copier, "follow", lambda self: (follow(self), run.save(STEPS))[0])
        copier.copy_next()
    assert "step_0000001" not in names(run.folder / "hd1")


def test_a_damaged_checkpoint_pushes_out_no_copy(tmp_path):
    run = Run(tmp_path / "run", tmp_path / "mirror", keep=1)
    run.mirrored(1)
    flip_a_byte(run.save(2) / "__1_0.distcp")
    run.catch_up()
    assert run.whole() == [1]
    run.mirrored(3)
    assert names(run.mirror / "hd1") == ["step_0000003"]


@pytest.mark.parametrize(
    ("file", "harm"), [("__0_0.distcp", flip_a_byte), ("__0_0.distcp", os.remove), (MANIFEST, flip_a_byte)]
)
def test_a_damaged_copy_gives_way_to_the_one_before_and_is_replaced(run, file, harm):
    run.mirrored(STEPS)
    run.mirrored(1, 2, streams=2)
    harm(run.mirror / "hd2/step_0000002" / file)
    assert run.restored() == ["hd1/step_0000100", "hd2/step_0000001"]
    run.mirrored(2, streams=2)
    assert run.restored() == ["hd1/step_0000100", "hd2/step_0000002"]


def test_with_no_intact_copy_the_run_does_not_start_again(run):
    run.mirrored(1)
    flip_a_byte(run.mirror / "hd1/step_0000001/__0_0.distcp")
    for _ in range(2):
        with pytest.raises(UserError, match=r"every copy in .* is damaged"):
            run.restored()


def test_a_folder_that_is_behind_leaves_the_mirror_alone_and_is_restored(run):
    run.mirrored(STEPS)
    run.mirrored(8, 9, streams=2)
    shutil.rmtree(run.folder / "hd2")
    run.save(1, streams=2)
    before = file_stamps(run.mirror)
    with pytest.raises(UserError, match="hd2/step_0000009, which is further"):
        run.catch_up()
    assert file_stamps(run.mirror) == before
    shutil.rmtree(run.folder / "hd1")  # an earlier stage may be deleted
    restore([run.config])
    assert names(run.folder / "hd2") == ["step_0000001", "step_0000009"] and not (run.folder / "hd1").exists()


def test_it_follows_a_rollback(tmp_path):
    run = Run(tmp_path / "run", tmp_path / "mirror", keep=5)
    run.mirrored(1, 2, STEPS)
    run.mirrored(1, streams=2)
    write_rollbacks(run.folder, record := [Rollback(1, "hd1", 1, ["hd2"], 4, 2, 12, True)])
    for undone in ("hd2", "hd1/step_0000002", "hd1/step_0000100"):
        shutil.rmtree(run.folder / undone)
    run.copier().follow()
    assert run.restored() == ["hd1/step_0000001"] and read_rollbacks(run.folder) == record
    again = (run.save(2, rollbacks=1) / "__0_0.distcp").read_bytes()
    run.catch_up()
    assert run.restored() == ["hd1/step_0000002"]
    assert (run.folder / "hd1/step_0000002/__0_0.distcp").read_bytes() == again


def test_a_folder_that_lacks_a_rollback_is_refused_and_leaves_the_mirrors_record(run):
    run.mirrored(1)
    write_rollbacks(run.folder, record := [Rollback(1, "hd1", 1, [], 4, 2, 12, True)])
    run.catch_up()
    (run.folder / "rollbacks.json").unlink()
    run.catch_up()
    with pytest.raises(UserError, match="lacks a rollback that its mirror has"):
        restore([run.config])
    assert run.restored() == ["hd1/step_0000001"] and read_rollbacks(run.folder) == record


def test_a_restore_takes_nothing_from_a_killed_save_and_brings_the_trackers_id(run, tmp_path):
    (tracker := run.save(1).with_name("wandb")).mkdir()
    (tracker / "id").write_text("a1")
    run.mirrored(2, frozen=b"new")
    shutil.rmtree(run.folder)
    (left := run.folder / "hd1/.partial").mkdir(parents=True)
    (left / "index.sqlite").touch()
    (linked := tmp_path / "linked").write_bytes(b"old")
    os.link(linked, left / "frozen_0.distcp")
    restore([run.config])
    restored = run.folder / "hd1/step_0000002"
    assert not (damage(restored) or left.exists() or (restored / "index.sqlite").exists())
    assert linked.read_bytes() == b"old" and (tracker / "id").read_text() == "a1"


def test_a_mirror_has_one_run(run, tmp_path):
    def assert_refused(other, words):
        before = file_stamps(run.mirror)
        for action in (lambda: restore([other.config]), other.catch_up)[: 1 + other.folder.exists()]:
            with pytest.raises(UserError, match=words):
                action()
        assert file_stamps(run.mirror) == before

    restore([run.config])
    assert_refused(Run(tmp_path / "pasted", run.mirror), f"holds the run {run.folder}")
    run.mirrored(1)
    assert_refused(Run(shutil.copytree(run.folder, tmp_path / "copied"), run.mirror), "holds the run")
    moved = Run(run.folder.rename(tmp_path / "moved"), run.mirror)
    moved.mirrored(2)
    # A folder that was given up for lost comes back.
    moved.folder.rename(tmp_path / "lost")
    assert moved.restored() == ["hd1/step_0000002"]
    shutil.rmtree(moved.folder)
    (tmp_path / "lost").rename(moved.folder)
    assert_refused(moved, "another run that had this run.dir")
    (run.mirror / ".mirror/owner.json").unlink()  # as the message says
    assert Run(tmp_path / "elsewhere", run.mirror).restored() == ["hd1/step_0000002"]
    with pytest.raises(UserError, match="a checkpoint that no mirror wrote"):
        Run(tmp_path / "new", moved.folder).restored()


def test_its_process_outlasts_a_failing_store_and_is_replaced_if_it_is_killed(run, monkeypatch):
    said = []
    monkeypatch.setattr(mirroring.log, "handle", lambda record: said.append(record.getMessage()))
    monkeypatch.setattr(mirroring.log, "isEnabledFor", lambda level: level >= logging.INFO)
    monkeypatch.setattr(mirroring, "RESTART_SECONDS", 0)
    run.mirror.touch()  # no folder can be made there
    run.save(1)
    lag = Service(run.folder, str(run.mirror), 0)._lag()
    assert lag == "The mirror is behind: it has no copy yet, and the run has saved hd1/step_0000001."
    with closing(mirroring.Mirroring(run.folder, str(run.mirror))) as own:
        wait_until(lambda: said)
        run.mirror.unlink()
        wait_until(lambda: len(said) == 3)
        own._process.kill()
        wait_until(lambda: len(said) == 4)
        run.save(2)
        own.end()
        wait_until(lambda: not own.is_running)
    beginnings = "Cannot write the mirror", "Mirrored hd1", "The mirror works again", "The mirror's process", "Mirrored"
    assert all(line.startswith(words) for line, words in zip(said, beginnings, strict=True)), said
    assert own.has_all and run.whole() == [1, 2]


def test_a_request_to_stop_ends_the_wait_for_the_last_copy(run):
    run.save(1)
    os.makedirs(run.mirror / ".mirror")
    os.mkfifo(run.mirror / ".mirror/owner.json")  # its reader waits for ever, as on a lost mount
    looks = count()
    with mirroring.mirrored(run.config) as wait:
        wait(lambda: next(looks) == 3)
    assert next(looks) == 4 and not run.whole()


def test_on_s3_frozen_files_are_sent_once_and_a_broken_connection_loses_nothing(tmp_path, bucket, proxy):
    run, frozen = Run(tmp_path / "run", f"{bucket.url}/a run", keep=1), os.urandom(2**20)
    proxy.cut_after = 2**19
    run.mirrored(1, frozen=frozen)
    assert not proxy.cuts_left
    sent = proxy.uploaded
    run.mirrored(2, frozen=frozen)
    assert proxy.uploaded - sent < len(frozen) / 4 and run.whole() == [2]
    proxy.cuts_left = 1
    assert run.restored() == ["hd1/step_0000002"] and not proxy.cuts_left


def test_on_s3_the_parts_of_a_killed_upload_are_removed(tmp_path, bucket):
    run, place = Run(tmp_path / "run", f"{bucket.url}/run"), {"Bucket": bucket.name}
    run.mirrored(1, size=2**25)  # in several parts
    assert run.restored() == ["hd1/step_0000001"]
    key = "run/hd1/step_0000001/__0_0.distcp"
    bucket.fs.rm([f"{bucket.name}/{key}", f"{bucket.name}/run/hd1/step_0000001/{MANIFEST}"])
    bucket.fs.call_s3("create_multipart_upload", Key=key, **place)
    assert bucket.fs.call_s3("list_multipart_uploads", Prefix=key, **place).get("Uploads")
    run.mirrored(2)
    assert not bucket.fs.call_s3("list_multipart_uploads", Prefix=key, **place).get("Uploads")
    assert not bucket.fs.find(f"{bucket.name}/run/hd1/step_0000001")
