"""An export's folder. It changes only once the export is complete, and keeps files that are no model's."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hdtrain.errors import require

_STAGING = "export.partial"
# In the order of removal: without its config, a folder that is half replaced loads as nothing.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "modeling_hidden_decoding.py", "hdtrain_lineage.json"),
    *("adapter_config.json", "adapter_model.safetensors"),  # which would be taken for the model
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def check_destination(folder: Path, overwrite: bool) -> None:
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Name a folder for the export.")
    require(
        overwrite or not folder.exists() or not any(folder.iterdir()),
        f"{folder} is not empty. Name another folder, or replace the model in it with --overwrite.",
    )


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files replace the model in `folder` if the block ends without an error."""
    existed, staging = folder.exists(), folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # of an export that was killed
    staging.mkdir(parents=True)
    try:
        yield staging
        files = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == "config.json")
        for path in files:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                folder.rmdir()
        raise
    for pattern in _MODEL_FILES:
        for path in folder.glob(pattern):
            path.unlink()
    for path in files:
        (target := folder / path.relative_to(staging)).parent.mkdir(exist_ok=True)
        path.replace(target)
    shutil.rmtree(staging)
