"""Blocklists: words and phrases that are masked before they are committed."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from livesub.errors import UsageError
from livesub.text.delimited import (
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
from livesub.text.phrase_matcher import PhraseMatcher, get_phrase_key
from livesub.text.words import split_words

MAX_BYTES = 200_000
MAX_ENTRIES = 10_000
MAX_ENTRY_CHARACTERS = 100

_TRAILING_WILDCARD = re.compile(r"[^\s*]\*$")  # not "f***", which is literal
_TRAILING_NOTE = re.compile(r"(?<=[^\s#])\s{1,9}(?:(?:#|//).*|\([^()]*\)$)")
_TRAILING_MARKS = re.compile(r"(?<=[\w\"'”’])[.!?。！？…]{1,3}$")
_UNSPOKEN = re.compile(
    r'[()\[\]{}<>="“”„«»\\（）→]|^[#_/^%~:.!?&]|[_/^~:&]$|\.\*$|: | [-–—/]+ |(?<=[^\W\d])/(?=[^\W\d])'
)
_HEADING = re.compile(
    r"((blocked|banned|bad|forbidden|swear)[ _])?(words?|terms?|phrases?|entry|entries)|(block|black|deny|word) ?list",
    re.IGNORECASE,
)


def read_blocklist(text: str) -> list[str]:
    """Parse `text` with one entry per line, or with a single line of separated entries."""
    if len(text.encode(errors="replace")) > MAX_BYTES:
        raise UsageError(f"the blocklist is over the limit of {MAX_BYTES // 1000} kB: shorten it")
    try:
        entries = {_parse_entry(number, cell): None for number, cells in _read_entry_rows(text) for cell in cells}
    except LineError as error:
        raise UsageError(f"blocklist, {error}") from None
    if len(entries) > MAX_ENTRIES:
        raise UsageError(f"the blocklist is over the limit of {MAX_ENTRIES} entries: shorten it")
    return list(entries)


def _read_entry_rows(text: str) -> list[Row]:
    """Skip a heading and reject a second column, so that neither is masked by mistake."""
    reject_json(lines := split_numbered_lines(text), "give one entry per line")
    lines = [
        (number, re.sub("[;|\t，、；]", ",", strip_list_marker(_TRAILING_NOTE.sub("", line))))
        for number, line in lines
        if not line.lstrip('"').startswith("sep=")
    ]
    rows = [(number, list(filter(None, cells))) for number, cells in split_rows(lines, ",")]
    entry_rows = [row for row in rows if not is_comment(row[1])]
    if len(entry_rows) > 1:
        if all(cells[0].startswith(f"{index} ") for index, (_, cells) in enumerate(entry_rows, 1)):
            for _, cells in entry_rows:
                cells[0] = cells[0].partition(" ")[2]
        for number, cells in entry_rows:
            if len(cells) > 1:
                hint = "give one entry per line, and no notes or other columns"
                raise LineError(number, cells[1], f"is in a second column; {hint}")
        if _HEADING.fullmatch(entry_rows[0][1][0]):
            return entry_rows[1:]
    check_no_title(rows)
    return entry_rows


def _parse_entry(line_number: int, cell: str) -> str:
    entry = normalize_cell(line_number, cell, MAX_ENTRY_CHARACTERS, "give one phrase per line")
    entry = _TRAILING_MARKS.sub("", strip_quotes(_TRAILING_MARKS.sub("", entry)))
    if match := _UNSPOKEN.search(entry):
        hint = "give only the words to mask, one entry per line, and start a note with ' # '"
        raise LineError(line_number, entry, f"would never match, as it contains {match[0].strip()!r}; {hint}")
    if entry.startswith("*") or "* " in entry or entry.endswith(" *"):
        raise LineError(line_number, entry, "has a misplaced *; it can only end the last word, as in darn*")
    if not get_phrase_key(entry):
        raise LineError(line_number, entry, "contains no word; remove it")
    return entry


class Blocklist:
    def __init__(self, entries: Iterable[str]) -> None:
        self._matcher = PhraseMatcher[str]()
        for entry in entries:
            is_prefix = _TRAILING_WILDCARD.search(entry) is not None
            self._matcher.add_phrase(entry[:-1] if is_prefix else entry, entry, is_prefix)

    def mask_words(self, words: Sequence[str]) -> list[str]:
        masked, offsets = self.mask_text("".join(words)), accumulate(map(len, words), initial=0)
        return [masked[start:end] for start, end in pairwise(offsets)]

    def mask_text(self, text: str) -> str:
        """Replace each character of a blocked word with `*`."""
        characters = list(text)
        for match in self._matcher.find_matches(text):
            for _, start, end in match.tokens:
                characters[start:end] = "*" * (end - start)
        return "".join(characters)

    def get_committable_length(self, text: str, final: bool) -> int:
        """Return the length of the prefix of `text` whose masking no later word can change."""
        partial_start = None if final else self._matcher.find_partial_match(text)
        if partial_start is None:
            return len(text)
        matches = self._matcher.find_matches(text)
        inner_offsets = {offset for match in matches for offset in range(match.start + 1, match.end)}
        return max(
            (end for end in _find_word_ends(text) if end <= partial_start and end not in inner_offsets), default=0
        )


def _find_word_ends(text: str) -> list[int]:
    ends = [offset for offset, char in enumerate(text, 1) if not char.isspace()]
    return [ends[count - 1] for count in accumulate(len(word.replace(" ", "")) for word in split_words(text))]
