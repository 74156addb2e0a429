"""Parses a table of word times."""

import re
import unicodedata
from dataclasses import dataclass, replace

from livesub.gateway.feeds.cue import Cue
from livesub.text.delimited import MAX_TITLE_ROWS, SEPARATORS, Line, LineError, split_cells
from livesub.text.words import split_words

MAX_ROW_CHARACTERS = 2000
MAX_WORD_MS = 30_000  # A longer word means that the times are not in seconds.

_NUMBER = re.compile(r"\+?(?:\d{1,9}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?0?\d)?")
_GROUPED_NUMBER = re.compile(r"\d{1,3}(?P<mark>[.,\s'’])\d{3}(?!(?P=mark))[.,]\d+")  # 1,234.5 or 1.234,5
_CLOCK_TIME = re.compile(r"(?:\d{1,3}:[0-5]\d:[0-5]\d(?:[.,]\d+)?|\d{1,3}:[0-5]\d[.,]\d+)")
_TIME_CELL = re.compile(r'(^|[\t;|,])[ "]{0,3}\d[\d.,:]{0,15}[ "]{0,3}[\t;|,]')
_UNITS_ROW = re.compile(r"(?:\W|\b(?:m?s|secs?|seconds|text)\b)+")
_HEADINGS = [
    re.compile(r"(start|begin|from|onset)(time)?(in)?(s|secs?|seconds|(?P<ms>ms|milliseconds))?"),
    re.compile(r"(end|stop|to|offset)(time)?(in)?(s|secs?|seconds|(?P<ms>ms|milliseconds))?"),
    re.compile(r"words?|text|token"),
]


@dataclass(frozen=True)
class _TableLayout:
    separator: str
    columns: tuple[int, ...]  # of start, end and word
    units_ms: tuple[int, ...]  # of start and end
    width: int
    header: bool


def parse_table(lines: list[Line]) -> list[Cue]:
    rows = _join_quoted_lines([row for row in lines if row[1].strip(SEPARATORS + ' "') and row[1][:3] != "```"])
    if not rows:
        return []
    first_index, layout = _find_layout(rows)
    marks: set[str] = set()
    # Concatenated tables repeat their header.
    data_rows = [row for row in rows[first_index:] if not (layout.header and row[1] == rows[first_index][1])]
    if layout.header and data_rows and _UNITS_ROW.fullmatch(units_line := data_rows[0][1]):
        layout, data_rows = replace(layout, units_ms=(1, 1)) if "ms" in units_line else layout, data_rows[1:]
    cues = [_parse_row(number, line, layout, marks) for number, line in data_rows]
    if not marks and layout.units_ms == (1000, 1000) and 2 * sum(map(_is_overlong, cues)) > len(cues):
        # Whisper writes whole milliseconds, and names no unit.
        cues = [replace(cue, start_ms=cue.start_ms // 1000, end_ms=cue.end_ms // 1000) for cue in cues]
    previous_ms = 0
    for (number, line), cue in zip(data_rows, cues, strict=True):
        if cue.start_ms < previous_ms:
            raise LineError(number, line, "starts before the row above; sort the rows by start")
        if _is_overlong(cue):
            hint = "give seconds, or head the columns start_ms, end_ms, word for milliseconds"
            raise LineError(number, line, f"gives a word over {MAX_WORD_MS // 1000} s; {hint}")
        previous_ms = cue.start_ms
    return cues


def _join_quoted_lines(lines: list[Line]) -> list[Line]:
    """A quoted cell continues on the next line, unless that is a row: a word may open a quotation."""
    rows: list[Line] = []
    for number, line in lines:
        is_continued = rows and len(rows[-1][1]) < MAX_ROW_CHARACTERS and rows[-1][1].count('"') % 2
        if is_continued and '"' in line and not _TIME_CELL.search(line):
            rows[-1] = rows[-1][0], f"{rows[-1][1]} {line}"
        else:
            rows.append((number, line))
    return rows


def _is_overlong(cue: Cue) -> bool:
    return bool(cue.text) and cue.end_ms - cue.start_ms > MAX_WORD_MS * len(split_words(cue.text))


def _find_layout(rows: list[Line]) -> tuple[int, _TableLayout]:
    """Return the index of the first header or data row, and the layout that it implies."""
    for index, (_, line) in enumerate(rows[:MAX_TITLE_ROWS]):
        for separator in SEPARATORS:
            if layout := _detect_layout(split_cells(line, separator), separator):
                if not layout.header:
                    _check_titles(rows[:index], separator)
                return index, layout
    raise _create_row_error(*rows[0])


def _detect_layout(cells: list[str], separator: str) -> _TableLayout | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    candidates = [
        [(index, match) for index, name in enumerate(names) if (match := heading.fullmatch(name))]
        for heading in _HEADINGS
    ]
    if all(len(matches) == 1 for matches in candidates):
        units_ms = tuple(1 if match["ms"] else 1000 for [(_, match)] in candidates[:2])
        return _TableLayout(separator, tuple(index for [(index, _)] in candidates), units_ms, len(cells), header=True)
    start = next((index for index, cell in enumerate(cells) if cell), 0)
    if len(cells) >= start + 3 and all(map(_is_time, cells[start : start + 2])):
        return _TableLayout(separator, (start, start + 1, start + 2), (1000, 1000), len(cells), header=False)
    return None


def _check_titles(rows: list[Line], separator: str) -> None:
    """Reject a malformed data row among the title rows of a table that has no header."""
    for number, line in rows:
        cells = [cell for cell in split_cells(line, separator) if cell]
        if len(cells) >= 3 or any(map(_is_time, cells)) or re.match(r"[\d.,:]+[\s;|,]+\d", line):
            raise _create_row_error(number, line)


def _create_row_error(number: int, line: str) -> LineError:
    hint = "give start, end and word on one line, separated by tabs, or a header with those three names"
    return LineError(number, line, f"is not a row of timed text; {hint}")


def _parse_row(number: int, line: str, layout: _TableLayout, marks: set[str]) -> Cue:
    """Parse a row, and add its decimal marks to `marks`."""
    cells = split_cells(line, layout.separator)
    if len(cells) <= max(layout.columns):
        raise _create_row_error(number, line)
    extra_cells = (
        cells[layout.width :] if layout.header else cells[: layout.columns[0]] + cells[layout.columns[2] + 1 :]
    )
    if any(extra_cells) or (layout.separator == "," and len(cells) > layout.width):
        hint = f"quote cells that contain {layout.separator!r}, or name every column in a header"
        raise LineError(number, line, f"has too many cells; {hint}")
    start, end, text = (cells[column] for column in layout.columns)
    start, end = (_remove_thousands_mark(unicodedata.normalize("NFKC", cell)) for cell in (start, end))
    for cell in start, end:
        if not _is_time(cell):
            raise LineError(number, cell, "is not a time; write seconds, such as 12.5")
        marks.update(set(cell) & set(".,:"))
        if marks >= set(".,"):
            raise LineError(number, cell, "mixes decimal points and commas in the file; use one of them")
    return Cue(number, _parse_time_ms(start, layout.units_ms[0]), _parse_time_ms(end, layout.units_ms[1]), text)


def _remove_thousands_mark(cell: str) -> str:
    """Remove a thousands mark if a following decimal mark makes it unambiguous."""
    return cell.replace(match["mark"], "") if (match := _GROUPED_NUMBER.fullmatch(cell)) else cell


def _is_time(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_remove_thousands_mark(cell)) or _CLOCK_TIME.fullmatch(cell))


def _parse_time_ms(cell: str, unit_ms: int) -> int:
    parts = cell.replace(",", ".").split(":")
    value: float = sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))
    return round(value * (unit_ms if len(parts) == 1 else 1000))
