"""Peak memory of `hdtrain export --average 3` against a plain export, of a stage with three checkpoints or more."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hdtrain.checkpoint.manifest import newest_manifest
from hdtrain.spec.tensors import tensor_shapes


def peak_megabytes(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        _, status, usage = os.wait4(
            subprocess.Popen([sys.executable, "-m", "hdtrain", "export", *arguments, out]).pid, 0
        )
    if status:
        raise SystemExit("hdtrain export failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further arguments go to both exports.")
    parser.add_argument("stage", type=Path)
    options, further = parser.parse_known_args()
    config = newest_manifest(options.stage).config
    largest = 4 * max(map(math.prod, tensor_shapes(config.model, config.stage.streams).values())) / 1e6
    plain, mean = (peak_megabytes(*further, *own, str(options.stage)) for own in ([], ["--average=3"]))
    print("| Plain export | Mean of three | Difference | Largest tensor, in float32 |\n|---|---|---|---|")
    print(f"| {plain:,.0f} MB | {mean:,.0f} MB | {mean - plain:+,.0f} MB | {largest:,.0f} MB |")


if __name__ == "__main__":
    main()
