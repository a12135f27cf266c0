"""Prints pip constraints that keep those of the compiled libraries that the base image has."""

import sys
from importlib import metadata

# numpy is among them because the others were compiled against it.
for name in ("torch", "transformer-engine", "flash-attn", "apex", "numpy"):
    try:
        print(f"{name}=={metadata.version(name)}")
    except metadata.PackageNotFoundError:
        if name == "torch":
            sys.exit("The base image has no torch. Use one of NVIDIA's PyTorch images.")
