"""Splits text at line break opportunities, and measures its width in cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import regex
from wcwidth import wcswidth

# Classes of Unicode's line breaking algorithm (UAX 14). Small kana and iteration marks count as closing.
_CLOSING = r"[\p{lb=CL}\p{lb=CP}\p{lb=EX}\p{lb=IS}\p{lb=NS}\p{lb=CJ}\p{lb=IN}\p{lb=PO}”’»]"
_OPENING = r"[\p{lb=OP}“‘«]"
_IDEOGRAPH = r"[\p{lb=ID}\p{lb=CJ}]"
_WIDE_CLOSING = rf"(?=\p{{ea=W}}|\p{{ea=F}}){_CLOSING}"
_LETTER = rf"(?!{_IDEOGRAPH}|{_WIDE_CLOSING}|{_OPENING}{{1,3}}{_IDEOGRAPH})(?=[^ ])\X"
_WORD = regex.compile(
    rf"( ?)(?=[^ ])((?:« (?=[^ ]))?{_OPENING}*+(?:(?:{_LETTER})++|(?=[^ ])\X)?"
    rf"(?:(?: (?=[!?:;»%](?!\w)))?(?={_CLOSING})\X)*+)"
)
_ALL_CLOSING = regex.compile(rf"{_CLOSING}+")
_TRAILING_OPENING = regex.compile(rf"{_OPENING}$")
# Control characters, characters that XML forbids, and bidirectional overrides.
_UNPRINTABLE = regex.compile(r"[\p{Cc}\p{Noncharacter_Code_Point}\u202a-\u202e\u2066-\u2069]")
_BREAKING_SPACE = regex.compile(r"[^\S\u00a0\u202f]+")


@dataclass(frozen=True)
class Word:
    text: str
    has_leading_space: bool
    cell_count: int

    @property
    def is_closing(self) -> bool:
        """Whether it must not start a line."""
        return self.text in tuple("!?:;»%") if self.has_leading_space else bool(_ALL_CLOSING.fullmatch(self.text))

    @property
    def is_opening(self) -> bool:
        """Whether it must not end a line."""
        return bool(_TRAILING_OPENING.search(self.text))


def normalize_line(text: str) -> str:
    """Collapse runs of spaces and line breaks to one space, and remove unprintable characters."""
    return regex.sub(" +", " ", _UNPRINTABLE.sub("", _BREAKING_SPACE.sub(" ", text)))


def count_cells(text: str) -> int:
    """A full-width character occupies two cells, a combining mark none."""
    return max(wcswidth(text), 0)


def split_line(line: str, max_cells: int) -> Iterator[Word]:
    """Yield words and ideographs with their punctuation. Words wider than `max_cells` are split between graphemes."""
    for space, word in _WORD.findall(line):
        for part in [space + word] if count_cells(word) <= max_cells else _split_long_word(space + word, max_cells):
            yield Word(text := part.lstrip(" "), part[0] == " ", count_cells(text))


def _split_long_word(word: str, max_cells: int) -> Iterator[str]:
    part, cell_count = "", 0
    for grapheme in regex.findall(r" ?\X", word):
        if part and cell_count + count_cells(grapheme) > max_cells:
            yield part
            part, cell_count = "", 0
        part, cell_count = part + grapheme, cell_count + count_cells(grapheme)
    yield part
