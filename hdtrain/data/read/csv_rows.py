"""The rows of CSV and TSV files."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

from hdtrain.data.read.bad_records import RECORD_CHARACTERS, BrokenFile, DataWarning, Record, Unreadable
from hdtrain.data.read.opening import Lines

_MOST_TITLE_LINES = 10
_QUOTES = "If its quotes are only text, save the file as JSONL, or as CSV with such cells quoted."


def csv_rows(lines: Lines, fields: Sequence[str], *, tabs: bool) -> Iterator[Record]:
    """Excel may write a title above the header, and semicolons where the comma is the decimal point."""
    known = {field.lower(): field for field in fields}
    first = list(islice(lines, _MOST_TITLE_LINES))
    texts = [str(line) for _, line in takewhile(lambda numbered: isinstance(numbered[1], str), first)] or [""]
    words = ({name.strip('" \n') for name in re.split("[,;\t]", text.lower())} for text in texts)
    title = next((at for at, names in enumerate(words) if known.keys() & names), 0)
    header = texts[title]
    # csv.Sniffer fails on one column, and takes the comma of `id;text;price, net`.
    delimiter = max("\t,;" if tabs else ",\t;", key=header.count)
    # TSV often has no quoting at all. A quoted header shows that this file has.
    may_lack_quoting = (tabs or delimiter == "\t") and '"' not in header
    written: list[str] = []  # the lines of the row being read

    def noted() -> Iterator[str]:
        for number, line in chain(first[title:], lines):
            if isinstance(line, Unreadable):  # it may have opened or closed a quote
                raise BrokenFile(number, line.reason)
            written.append(line)
            yield line

    csv.field_size_limit(RECORD_CHARACTERS)
    reader = csv.reader(noted(), strict=True, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header)
    try:
        names = [known.get(name.strip().lower(), name.strip()) for name in next(reader, [])]
        written.clear()
        for cells in reader:
            last = title + reader.line_num
            if warning := _doubtful_quotes(written, cells, delimiter, may_lack_quoting):
                yield f"line {last - len(written) + 1}", warning
            written.clear()
            if not any(map(str.strip, cells)):
                continue
            unfit = Unreadable(f"the header has {len(names)} columns, and this row {len(cells)}. Is a quote missing?")
            yield f"line {last}", dict(zip(names, cells, strict=True)) if len(cells) == len(names) else unfit
    except csv.Error as error:
        raise BrokenFile(title + reader.line_num, f"not CSV ({error}). {_QUOTES}") from error


def _doubtful_quotes(lines: list[str], cells: list[str], delimiter: str, may_lack_quoting: bool) -> DataWarning | None:
    """A quote that opens a text, and that no writer put there, takes all up to the next one into its cell."""
    if len(lines) > 1:
        # With one column every line looks like a row, and a writer's CSV is the likelier.
        like_rows = all(line.count(delimiter) == len(cells) - 1 for line in lines)
        if like_rows and (len(cells) > 1 or may_lack_quoting):
            return DataWarning("quoted cells over lines that each look like a row", _QUOTES)
    elif may_lack_quoting and any(f'"{cell}"' in lines[0].rstrip("\n").split(delimiter) for cell in cells if cell):
        return DataWarning("cells that lose the quotes around them", _QUOTES)
    return None
