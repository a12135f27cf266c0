"""Takes the place of Python in a job: ranks that follow the trainer's rules for stopping, and cost nothing.

STAND_IN is the folder for their notes. STAND_IN_PLAN says what the ranks of hd1 do in each attempt:

    finish        finish the stage, as every attempt beyond the plan and every later stage does
    train:N       train until asked to stop, then save for N seconds
    load          have nothing to save, and so no handler for TERM
    crash         the last rank fails, and the others hang
    save-and-die  the same, by SIGKILL and after a checkpoint
    freeze        all of the last rank stops, as with its machine, and the others give up
    full-disk     train until asked to stop, then fail to save
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from hdtrain import UserError
from hdtrain.attempt import note_checkpoint, note_error, write_note
from hdtrain.cli.rank import DONE_FILE, take_slurm_rank
from hdtrain.cluster.supervisor import FROZEN_SECONDS, supervised
from hdtrain.config.cluster import STOP_FILE

take_slurm_rank()
stage = next(argument for argument in reversed(sys.argv) if argument.startswith(("+stage=", "run.until=")))
stage = stage.partition("=")[2]
attempt, rank = int(os.environ.get("SLURM_RESTART_COUNT", 0)), int(os.environ["RANK"])
plan = os.environ["STAND_IN_PLAN"].split() if stage == "hd1" else []
action, _, seconds = (plan[attempt] if attempt < len(plan) else "finish").partition(":")
stop_file, signals = Path(os.environ[STOP_FILE]), []


def note(event):
    record = {"arguments": sys.argv[1:], "cwd": os.getcwd(), "pid": os.getpid(), "stop_file": stop_file.exists()}
    names = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "CUDA_VISIBLE", "SLURMD_NODENAME", "STAND_IN")
    record |= {name: value for name, value in os.environ.items() if name.startswith(names)}
    path = Path(os.environ["STAND_IN"]) / f"{stage}-{attempt}-{event}-{rank}"
    path.with_suffix(".part").write_text(json.dumps(record))
    path.with_suffix(".part").rename(path.with_suffix(".json"))


def main():
    if action.startswith(("train", "full-disk")):
        signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    note("started")
    is_last = rank == int(os.environ["WORLD_SIZE"]) - 1
    if action == "finish":
        if rank == 0:
            Path(os.environ[DONE_FILE]).touch()
    elif action == "crash" and is_last:
        return 3
    elif action == "save-and-die" and is_last:
        note_checkpoint(Path(f"run/hd1/step_{attempt}"))
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "freeze":
        if not is_last:
            time.sleep(FROZEN_SECONDS + 2)
            write_note(f"followed.{rank}")  # as its heartbeat would
            return 1
        os.kill(os.getppid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
    elif action in ("crash", "save-and-die", "load"):
        time.sleep(900)
    else:
        while not (signals or stop_file.exists()):
            time.sleep(0.1)
        if action == "full-disk":
            note_error(UserError("Make room."))
            return 1
        time.sleep(float(seconds))
        note("saved")
    return 0


sys.exit(supervised(main))
