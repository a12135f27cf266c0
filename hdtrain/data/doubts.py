"""Text that is learnt as it stands, but that its author probably meant otherwise."""

import re
from collections import Counter
from collections.abc import Iterable

from hdtrain.data.bad_records import Doubt
from hdtrain.data.chat_template import any_of
from hdtrain.data.formats import LARGE_FILE_POINTER
from hdtrain.errors import printable

USUAL_END = "<|endoftext|>"  # many corpora have it, whatever the tokenizer
_PLACEHOLDERS = {
    Doubt("documents that only point to a large file", "Fetch the files themselves."): LARGE_FILE_POINTER,
    Doubt("documents that are web pages", "If a download failed, get the file again."): re.compile(
        r"\s*<(!doctype html|html[ >])", re.IGNORECASE
    ),
    Doubt("documents that are only a placeholder, such as nan or [deleted]", "Filter them out."): re.compile(
        r"(nan|NaN|None|null|NULL|N/A|<NA>|\[deleted\]|\[removed\]|Entry not found|404: Not Found)\s*\Z"
    ),
}


class Doubts:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        self._markers = re.compile(any_of({*special_tokens, USUAL_END}))

    def of_document(self, text: str) -> list[tuple[Doubt, int]]:
        placeholders = [(doubt, 1) for doubt, pattern in _PLACEHOLDERS.items() if pattern.match(text)]
        return placeholders + self.of_markers(
            text, 'To end documents, give each a record; for tokens, give "input_ids".'
        )

    def of_markers(self, text: str, remedy: str) -> list[tuple[Doubt, int]]:
        if not self._markers.search(text):
            return []
        names = Counter(found[0] for found in self._markers.finditer(text))
        return [(Doubt(f"{printable(name)} as text, not as a special token", remedy), n) for name, n in names.items()]
