"""`hdtrain prepare` as one task of a job array. Its arguments come on standard input, each ended by NUL."""

import os
import sys

from hdtrain.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("prepare", os.fsdecode(sys.stdin.buffer.read()).split("\0")[:-1]))
