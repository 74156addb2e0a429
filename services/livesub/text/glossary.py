"""Glossaries: the required spelling and translations of names and terms."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

from livesub.errors import UsageError
from livesub.text.delimited import (
    MAX_TITLE_ROWS,
    SEPARATORS,
    Line,
    LineError,
    Row,
    check_no_title,
    is_comment,
    normalize_cell,
    reject_json,
    split_numbered_lines,
    split_rows,
    strip_list_marker,
    strip_quotes,
)
from livesub.text.languages import AUTO, get_language_name, parse_language
from livesub.text.phrase_matcher import PhraseMatcher, get_phrase_key
from livesub.v1.messages_pb2 import Session, Term

MAX_FILE_CHARACTERS = 2_000_000
MAX_LINES = 50_000
MAX_BYTES = 600_000  # Serialized terms. With the blocklist, a Session must fit in a 1 MB bus message.
MAX_TERMS = 10_000
MAX_TERM_CHARACTERS = 100
MAX_COLUMNS = 100

_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[\t;|,]*', re.IGNORECASE)
_SOURCE = re.compile(r"source|src|original|terms?|names?|words?|phrases?")
_TARGET = re.compile(r"target|tgt|translations?")
_NOTES = re.compile(r"(note|comment|remark|description|definition|context|example)s?|category|type|status")
_PAIR_MARK = re.compile(r"[=→⇒↔]|->")
_WEAK_PAIR_MARK = re.compile(r":\s|：|\s[-–—/>]\s")  # One name may contain it.
_FILLER = re.compile(r"text|language|lang|in")
_NOTE, _UNKNOWN, _ANY_TARGET = "(note)", "(unknown)", "(target)"  # Column kinds other than a language code.


class Glossary:
    def __init__(self, terms: Iterable[Term]) -> None:
        self.spellings: list[str] = []
        self._matcher = PhraseMatcher[Term]()
        for term in terms:
            self.spellings.append(term.source)
            self._matcher.add_phrase(term.source, term)

    def find_required_terms(self, source_words: Sequence[str], lang: str) -> dict[str, str]:
        """Map the terms in `source_words` (which keep their leading spaces) to their `lang` translations, in order."""
        terms = (match.value for match in self._matcher.find_longest_matches("".join(source_words)))
        return {term.source: term.translations[lang] for term in terms if lang in term.translations}


def read_glossary(text: str, source_lang: str, target_langs: Sequence[str]) -> list[Term]:
    """Parse CSV or TSV `text`. All its languages are kept, because the session may add one later."""
    if len(text) > MAX_FILE_CHARACTERS:
        raise UsageError(f"the glossary is over the limit of {MAX_FILE_CHARACTERS} characters: shorten it")
    if source_lang == AUTO and text.strip():
        raise UsageError("a glossary needs the source language: name it with --from")
    try:
        lines = split_numbered_lines(text)
        while len(lines) > MAX_LINES:
            if lines.pop()[1].strip(SEPARATORS):  # A spreadsheet may export a million empty rows.
                raise UsageError(f"the glossary is over the limit of {MAX_LINES} lines: shorten it")
        terms = _build_terms(*_TableParser(source_lang, target_langs).parse_table(lines), source_lang)
    except LineError as error:
        raise UsageError(f"glossary, {error}") from None
    if not terms:
        raise UsageError("the glossary has no terms: add some, or give no glossary (in a session, DELETE it)")
    if Session(glossary=terms).ByteSize() > MAX_BYTES:
        raise UsageError(f"the glossary's terms are over the limit of {MAX_BYTES // 1000} kB: remove some")
    return terms


class _TableParser:
    """Detects the separator, the header and each column's language."""

    def __init__(self, source_lang: str, target_langs: Sequence[str]) -> None:
        self._source_lang, self._target_langs = source_lang, [lang for lang in target_langs if lang != source_lang]
        self._hint = f"start with a header such as {','.join([source_lang, *self._target_langs])},notes"

    def parse_table(self, lines: list[Line]) -> tuple[dict[str, int], Iterable[Row]]:
        """Return the column index of each language, and the data rows."""
        separators = SEPARATORS
        reject_json(lines, f"give CSV or TSV, and {self._hint}")
        if declaration := _SEPARATOR_DECLARATION.fullmatch(lines[0][1]):
            separators, lines = declaration[1], lines[1:]
        for single_column in False, True:  # Single-column headers come last: a title can look like one.
            for separator in separators:
                rows, previous_row = _split_uncommented_rows(lines, separator), None
                for line_number, cells in islice(rows, 2 if single_column else MAX_TITLE_ROWS):
                    if self._is_header(cells, single_column, is_first_row=previous_row is None):
                        columns = self._map_columns(line_number, cells)
                        if previous_row and previous_row[0] == line_number - 1:
                            self._check_row_above_header(*previous_row, columns)
                        return columns, _read_data_rows(cells, rows, separator)
                    previous_row = line_number, cells
        return {self._source_lang: 0}, self._parse_name_list(lines, separators)

    def _is_header(self, cells: list[str], single_column: bool, is_first_row: bool) -> bool:
        headings = [cell for cell in cells[:MAX_COLUMNS] if cell]
        if single_column:
            is_one_cell = len(headings) == 1 and not set(headings[0]) & set(SEPARATORS)
            return is_one_cell and self._classify_heading(headings[0]) == self._source_lang
        if len(headings) < 2:
            return False
        kinds = set(map(self._classify_heading, headings))
        if is_first_row and kinds & {self._source_lang, *self._target_langs}:
            return True
        return self._source_lang in kinds and len(kinds - {_UNKNOWN}) > 1

    def _check_row_above_header(self, line_number: int, cells: list[str], columns: dict[str, int]) -> None:
        """In a headerless table, the term `English,German` would be taken as the header and hide earlier rows."""
        if sum(bool(cells[index]) for index in columns.values() if index < len(cells)) > 1:
            reason = "may be a term above the header; start it with '# ' if it is a title"
            raise LineError(line_number, cells[0], f"{reason}, or {self._hint}")

    def _classify_heading(self, cell: str) -> str:
        """Return a language code, `_NOTE`, `_ANY_TARGET` or `_UNKNOWN`."""
        if len(cell) > MAX_TERM_CHARACTERS:
            return _UNKNOWN
        if lang := _try_parse_language(cell):
            return lang
        words = [word for word in re.findall(r"[^\W_]+", cell.lower()) if not _FILLER.fullmatch(word)]
        if any(map(_NOTES.fullmatch, words)):
            return _NOTE
        other_words = [word for word in words if not (_SOURCE.fullmatch(word) or _TARGET.fullmatch(word))]
        if other_words:  # "German (de)", "Target: German", "German (Germany)"
            return _try_parse_language(" ".join(other_words)) or _try_parse_language(cell.partition("(")[0]) or _UNKNOWN
        if any(map(_TARGET.fullmatch, words)):
            return _ANY_TARGET
        return self._source_lang if words else _UNKNOWN

    def _map_columns(self, line_number: int, cells: list[str]) -> dict[str, int]:
        if any(cells[MAX_COLUMNS:]):
            raise LineError(line_number, cells[0], f"starts a row of over {MAX_COLUMNS} columns; remove some")
        columns: dict[str, int] = {}
        unknown_headings = []
        for index, cell in enumerate(cells):
            kind = self._classify_heading(cell) if cell else _NOTE
            if kind == _ANY_TARGET:
                if len(self._target_langs) != 1:
                    raise LineError(line_number, cell, f"is in a column whose language is not named; {self._hint}")
                kind = self._target_langs[0]
            if kind in columns:
                raise LineError(line_number, cell, f"is a second column of {get_language_name(kind)}; {self._hint}")
            if kind == _UNKNOWN:
                unknown_headings.append(cell)
            elif kind != _NOTE:
                columns[kind] = index
        if self._source_lang not in columns:
            reason = f"has no column of {get_language_name(self._source_lang)}, the spoken language"
            raise LineError(line_number, ",".join(cells), f"{reason}; {self._hint}")
        missing_names = [get_language_name(lang) for lang in self._target_langs if lang not in columns]
        for cell in unknown_headings:
            if len(columns) == 1 or get_close_matches(cell.title(), missing_names):
                raise LineError(line_number, cell, f"is not a language; {self._hint}")
        return columns

    def _parse_name_list(self, lines: list[Line], separators: str) -> list[Row]:
        """Parse a headerless file. It must have one column, because nothing else identifies the source column."""
        padding = next((separator for separator in separators if _splits_every_row(lines, separator)), None)
        for separator in padding or separators:
            for line_number, cells in _split_uncommented_rows(lines, separator):
                if len(values := [cell for cell in cells if cell]) > 1:
                    reason = "starts a row of several cells under no header; quote it if it is one name"
                    raise LineError(line_number, values[0], f"{reason}, or {self._hint}")
        rows = list(split_rows(lines, padding or separators[-1]))
        check_no_title(rows)
        names = [
            (number, [strip_quotes(strip_list_marker("".join(cells)))])
            for number, cells in rows
            if not is_comment(cells)
        ]
        if names and all(_WEAK_PAIR_MARK.search(name) for _, (name,) in names):
            line_number, (name,) = names[0]
            raise LineError(line_number, name, f"looks like a term and its translation; use columns, and {self._hint}")
        return names


def _split_uncommented_rows(lines: list[Line], separator: str) -> Iterator[Row]:
    return (row for row in split_rows(lines, separator) if not is_comment(row[1]))


def _splits_every_row(lines: list[Line], separator: str) -> bool:
    """Whether every row contains `separator`, as when a spreadsheet exports empty columns."""
    return all(len(cells) > 1 for _, cells in _split_uncommented_rows(lines, separator))


def _try_parse_language(name: str) -> str | None:
    with suppress(UsageError):
        return parse_language(name)
    return None


def _read_data_rows(header: list[str], rows: Iterator[Row], separator: str) -> Iterator[Row]:
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            hint = f"quote cells that contain {separator!r}, or give every column a heading"
            raise LineError(line_number, separator.join(cells), f"has more cells than the header; {hint}")
        if cells != header:  # Concatenated tables repeat the header.
            yield line_number, cells


def _build_terms(columns: dict[str, int], rows: Iterable[Row], source_lang: str) -> list[Term]:
    terms: dict[tuple[str, ...], Term] = {}
    for line_number, cells in rows:
        texts = {
            lang: _parse_term(line_number, cells[index], is_alone=sum(map(bool, cells)) == 1)
            for lang, index in columns.items()
            if index < len(cells) and cells[index]
        }
        if not texts:
            continue
        source = texts.pop(source_lang, "")
        if not (key := get_phrase_key(source)):
            raise LineError(line_number, ",".join(cells), f"has no term in {get_language_name(source_lang)}; add it")
        term = terms.setdefault(key, Term(source=source))
        for lang, text in texts.items():
            if term.translations.setdefault(lang, text) != text:
                reason = f"has another {get_language_name(lang)} translation above; keep one"
                raise LineError(line_number, source, reason)
        if len(terms) > MAX_TERMS:
            raise UsageError(f"the glossary is over the limit of {MAX_TERMS} terms: remove some")
    return list(terms.values())


def _parse_term(line_number: int, cell: str, is_alone: bool) -> str:
    text = normalize_cell(line_number, cell, MAX_TERM_CHARACTERS, "shorten it")
    if _PAIR_MARK.search(text) and is_alone:
        raise LineError(
            line_number, text, "looks like a term and its translation; give each a column, under a header such as en,de"
        )
    if text.startswith('"') and text.count('"') % 2:
        raise LineError(line_number, text, "opens a quote that does not close; close it")
    return text
