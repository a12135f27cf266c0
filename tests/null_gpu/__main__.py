"""python -m tests.null_gpu COMMAND [ARGUMENT …]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.null_gpu import environment

with tempfile.TemporaryDirectory(prefix="null-gpu-") as folder:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment(Path(folder)) | {"PATH": path}))
