"""The program that a user runs, on the null GPU: growth, a save, a resume and an export."""

import shutil
import subprocess

from tests.support.commands import ROOT, metrics


class Shell:
    def __init__(self, bin_folder, environment):
        self.bin, self.environment = bin_folder, environment

    def run(self, program, *arguments, status=0, **variables):
        """All that it printed."""
        command, environment = [self.bin / program, *map(str, arguments)], self.environment | variables
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=ROOT, env=environment, timeout=3000, **output)
        assert status is None or done.returncode == status, done.stdout[-8000:]
        return done.stdout


def grows_resumes_and_exports(shell, folder, *overrides, export=(), **variables):
    """Returns the first run's log."""
    settings = ["+stage=hd4", f"run.dir={folder}", "train.fuse=on", "train.steps=2", "checkpoint.every=1", *overrides]
    train = ["torchrun", "--master-addr=127.0.0.1", "launch/train.py", *settings]
    log = shell.run(*train, **variables)
    assert "hd4: the kernels agree" in log and "expansion from n=2 to n=4" in log and "bf16 on 1 × cuda" in log, log

    shutil.rmtree(folder / "hd4/step_0000002")
    assert "hd4: resumes at step 1" in shell.run(*train, "train.startup_check=false")
    assert [line["step"] for line in metrics(folder / "hd4")] == [1, 2]

    said = shell.run("hdtrain", "export", folder / "hd4", folder / "export", *export)
    assert "differ from the trainer's by" in said and (folder / "export/config.json").exists()
    return log
