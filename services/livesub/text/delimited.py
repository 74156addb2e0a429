"""Lenient parsing of delimited text, whether typed or exported from a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from livesub.errors import UsageError

SEPARATORS = "\t;|,"
MAX_TITLE_ROWS = 50
CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f\ud800-\udfff]")

_MAX_ROW_LINES = 50
_COMMENT = re.compile(r"#{1,6} |```")
_JSON_START = re.compile(r'[\[{]\s*($|["\[\]{}])')
_LIST_MARKER = re.compile(
    r"^(?:[-–—*+>]\s+|[•◦▪■●○·‣⁃]\s*|\(?\d{1,5}(?:\)|\.(?!\d))\s*|[a-z]\)\s+)?(?:\[[ xX]\]\s+)?(?=\S)"
)
_QUOTED = re.compile('["\'`“„‘‚«‹「『]([^"“”„«»]+)["\'`”“’‘»›」』]')
_TITLE = re.compile(r"\b(glossary|(block|black|deny|word) ?list|words|terms|names)\b|\blist of\b|:$", re.I)

type Line = tuple[int, str]  # 1-based line number, and the text without surrounding spaces
type Row = tuple[int, list[str]]  # number of the first line, and the cells


class LineError(UsageError):
    def __init__(self, line_number: int, value: str, reason: str) -> None:
        super().__init__(f"line {line_number}: {value[:60]!r} {reason}")


def split_numbered_lines(text: str) -> list[Line]:
    """Byte order marks are stripped from every line, because files may have been concatenated."""
    return [(number, line.strip("\n \ufeff")) for number, line in enumerate(io.StringIO(text + "\n", None), 1)]


def reject_json(lines: Sequence[Line], hint: str) -> None:
    if (first := next((line for line in lines if line[1]), None)) and _JSON_START.match(first[1]):
        raise LineError(*first, f"looks like JSON; {hint}")


def strip_list_marker(line: str) -> str:
    """Remove the bullet or number before a typed list's entry."""
    return _LIST_MARKER.sub("", line)


def strip_quotes(entry: str) -> str:
    return match[1].strip() if (match := _QUOTED.fullmatch(entry)) else entry


def is_comment(cells: Sequence[str]) -> bool:
    return _COMMENT.match(cells[0]) is not None


def check_no_title(rows: Sequence[Row]) -> None:
    """Reject a headerless list that seems to start with a title, unless a comment marks where entries begin."""
    if not rows or is_comment(rows[0][1]):
        return
    line_number, title = rows[0][0], " ".join(rows[0][1]).strip()
    gaps = [
        next_number - number > 1 + "".join(cells).count("\n") and not is_comment(next_cells)
        for (number, cells), (next_number, next_cells) in pairwise(rows[:5])
    ]
    is_double_spaced = len(gaps) > 1 and all(gaps)
    is_separated = (gaps[:1] == [True] and not is_double_spaced) or gaps == [False, True, False, False]
    if is_separated or _TITLE.search(title):
        hint = "start it with '# ' if it is one, and if not, put a line '# entries' above it"
        raise LineError(line_number, title, f"looks like a title; {hint}")


def normalize_cell(line_number: int, cell: str, max_length: int, length_hint: str) -> str:
    """Collapse whitespace. Reject control characters and text over `max_length`."""
    text = " ".join(cell.split())
    if CONTROL.search(text):
        raise LineError(line_number, text, "contains a control character; save the file as UTF-8 text")
    if len(text) > max_length:
        raise LineError(line_number, text, f"is over {max_length} characters; {length_hint}")
    return text


def split_cells(line: str, separator: str) -> list[str]:
    return _parse_first_row([(1, line)], separator)[0]


def split_rows(lines: Sequence[Line], separator: str) -> Iterator[Row]:
    """Yield the non-empty rows. A quoted cell may span lines."""
    index = 0
    while index < len(lines):
        cells, line_count = _parse_first_row(lines[index : index + _MAX_ROW_LINES], separator)
        if any(cells):
            yield lines[index][0], cells
        index += line_count


def _parse_first_row(lines: Sequence[Line], separator: str) -> tuple[list[str], int]:
    """Return the row's cells and line count. An unclosed quote is literal text, and consumes no further rows."""
    reader = csv.reader((line + "\n" for _, line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells, line_count = next(reader), reader.line_num
    except csv.Error:
        cells, line_count = lines[0][1].split(separator), 1
    return [cell.strip() for cell in cells], line_count
