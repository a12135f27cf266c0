"""What a reader yields: a record, or the reason why there is none."""

from dataclasses import dataclass
from typing import Any

RECORD_CHARACTERS = 32_000_000
TOO_LARGE = f"the record has more than {RECORD_CHARACTERS:,} characters. Split it."
INVALID_BYTES = "these bytes are not text (invalid, or NUL). Save the file as UTF-8."


@dataclass(frozen=True)
class Unreadable:
    """Stands where a record could not be read."""

    reason: str
    ends_file: bool = False


@dataclass
class BrokenFile(Exception):
    """No record can be found from this line on."""

    line: int
    reason: str


@dataclass(frozen=True)
class DataWarning:
    """Stands before a record that was read, but perhaps not as it was meant."""

    kind: str  # as a plural, to be counted
    remedy: str


Record = tuple[str, Any]  # a place such as "line 3", and what JSON would hold there, an Unreadable or a DataWarning
