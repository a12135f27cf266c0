"""Prints pip constraints that keep the base image's compiled libraries. Fails if the image lacks one."""

import sys
from importlib import metadata

# numpy is among them because the others were compiled against it.
for name in ("torch", "transformer-engine", "flash-attn", "apex", "numpy"):
    try:
        print(f"{name}=={metadata.version(name)}")
    except metadata.PackageNotFoundError:
        sys.exit(f"The base image has no {name}. Use one of NVIDIA's PyTorch images.")
