"""python -m tests.pretend_gpu MODULE [ARGUMENT …], alone or under torchrun."""

import runpy
import sys

from tests.pretend_gpu import pretend_gpu

del sys.argv[0]
with pretend_gpu():
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
