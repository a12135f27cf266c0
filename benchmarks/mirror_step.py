"""A step's time while a checkpoint uploads at a limited rate, over its time while none does, within one run.

It needs `.ci/minio install`, and a second core for the server. The model is small, so that Python bounds a step.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import hdtrain
from hdtrain.checkpoint.manifest import PIN
from tests.support.store import Bucket, Proxy, serving

MODEL = ["+stage=hd1", "model.hidden=256", "data.seq_len=32", "train.global_batch=4", "train.peak_tflops=1"]


def serve(folder: Path, rate: float, parent: Connection) -> None:
    with serving(folder) as port:
        proxy = Proxy(port)
        proxy.rate = rate
        parent.send((Bucket.create(port).url, proxy.environment))
        parent.recv()
        parent.send(proxy.uploaded)


class Clock(hdtrain.Callback):
    """From the end of one step to the end of the next. Steps beside a save to disk count for neither side."""

    def __init__(self, seconds: float) -> None:
        self.times: dict[str, list[float]] = {"uploading": [], "idle": []}
        self._seconds, self._state, self._end, self._last = seconds, "", 0.0, 0.0

    def on_step(self, metrics: dict) -> None:
        now, folder = time.perf_counter(), self.stage.folder
        state = "saving" if (folder / ".partial").exists() else "uploading" if any(folder.glob(f"*/{PIN}")) else "idle"
        if state == self._state and state in self.times and any(folder.glob("step_*")):
            self.times[state].append(now - self._last)
        self._end = self._end or now + self._seconds
        if now > self._end:
            self.stage.request_stop()
        self._state, self._last = state, time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=90, help="of training")
    parser.add_argument("--saves", type=int, default=6, help="in that time")
    parser.add_argument("--rate", type=float, default=5, help="MB a second")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.Process(target=serve, args=(Path(scratch, "store"), options.rate * 1e6, theirs))
        server.start()
        theirs.close()
        url, environment = ours.recv()
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(environment)
        saving = ["checkpoint.every=0", f"checkpoint.minutes={options.seconds / options.saves / 60}"]
        keys = [f"run.dir={scratch}/run", f"checkpoint.mirror={url}/run", "train.steps=100000", "train.valid_every=0"]
        clock = Clock(options.seconds)
        try:
            hdtrain.train([*MODEL, *saving, *keys, "train.log_every=1000", *options.overrides], callbacks=[clock])
        finally:
            ours.send(None)
            uploaded = ours.recv()
            server.join()
    if not all(clock.times.values()):
        raise SystemExit("The store was always busy, or never. Choose another --rate or --saves.")
    for state, times in clock.times.items():
        mean, median = 1e3 * statistics.mean(times), 1e3 * statistics.median(times)
        print(f"{state:10}{len(times):6} steps, mean {mean:.1f} ms, median {median:.1f} ms")
    ratio = statistics.mean(clock.times["uploading"]) / statistics.mean(clock.times["idle"])
    print(f"{uploaded / 1e6:.0f} MB at {options.rate:g} MB/s: a step takes {ratio:.3f}× as long")


if __name__ == "__main__":
    main()
