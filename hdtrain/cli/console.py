"""What the user sees on stderr."""

import json
import logging
import os
import sys
import time
from pathlib import Path

from tqdm import tqdm


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if sys.stderr.isatty() else time.strftime("%Y-%m-%d %H:%M:%S ")
        warning = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(f"{prefix}{warning}{record.getMessage()}", file=sys.stderr)


def set_up() -> None:
    """Rank 0 speaks for all."""
    logger = logging.getLogger("hdtrain")
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    logger.setLevel(logging.INFO if int(os.environ.get("RANK", 0)) == 0 else logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def report_error(message: str) -> None:
    """Prints `message` once, however many of a machine's ranks ran into it."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file:
        # torchrun ends with a summary of its own: this makes it name our message as the root cause.
        details = {"message": message, "extraInfo": {"py_callstack": message, "timestamp": str(int(time.time()))}}
        try:
            Path(error_file).write_text(json.dumps({"message": details}))
            # The folder above is shared by the ranks of this launch.
            (Path(error_file).parent.parent / "reported").touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass
    print(f"Error: {message}", file=sys.stderr, flush=True)
