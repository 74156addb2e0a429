"""Whole-word phrase search that ignores case, Unicode form and spacing."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import regex

from livesub.text.words import SPACELESS

# A token is a word, or else one grapheme. Spaces, hyphens and invisible characters only separate tokens.
_LETTER = rf"(?!{SPACELESS.pattern})[\p{{L}}\p{{N}}]\p{{M}}*"
_TOKEN = regex.compile(rf"{_LETTER}(?:[\p{{Cf}}\p{{M}}]*{_LETTER})*|(?![\s\p{{Pd}}\p{{C}}])\X")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}|(?<=i)\u0307")  # İ folds to i and a dot


class TextToken(NamedTuple):
    key: str
    start: int
    end: int


class PhraseMatch[T](NamedTuple):
    tokens: list[TextToken]
    value: T

    @property
    def start(self) -> int:
        return self.tokens[0].start

    @property
    def end(self) -> int:
        return self.tokens[-1].end


def tokenize_text(text: str) -> list[TextToken]:
    return [TextToken(_normalize_token(match[0]), *match.span()) for match in _TOKEN.finditer(text)]


def get_phrase_key(text: str) -> tuple[str, ...]:
    """Return a key that is equal for phrases that match the same text."""
    return tuple(token.key for token in tokenize_text(text))


def _normalize_token(token: str) -> str:
    if token.isascii():
        return token.lower()
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", token).casefold())
    return _INVISIBLE.sub("", folded).replace("’", "'")


@dataclass(slots=True)
class _TrieNode[T]:
    value: T | None = None
    children: dict[str, Self] = field(default_factory=dict)
    prefix_values: dict[str, T] = field(default_factory=dict)  # For phrases whose last token is a prefix.


class PhraseMatcher[T]:
    """A trie of phrases with values. Search time is independent of the number of phrases."""

    def __init__(self) -> None:
        self._root = _TrieNode[T]()
        self._max_prefix_length = 0

    def add_phrase(self, phrase: str, value: T, is_prefix: bool = False) -> None:
        """With `is_prefix`, the last token of `phrase` matches every token that starts with it."""
        if not (keys := get_phrase_key(phrase)):
            return
        node = self._root
        for key in keys[:-1] if is_prefix else keys:
            node = node.children.setdefault(key, _TrieNode())
        if is_prefix:
            node.prefix_values[keys[-1]] = value
            self._max_prefix_length = max(self._max_prefix_length, len(keys[-1]))
        else:
            node.value = value

    def find_matches(self, text: str) -> Iterator[PhraseMatch[T]]:
        """Yield all matches, including overlapping ones, ordered by start and then by end."""
        tokens = tokenize_text(text)
        for start in range(len(tokens)):
            for end, node in self._walk_trie(tokens, start):
                if node.value is not None:
                    yield PhraseMatch(tokens[start:end], node.value)
                if node.prefix_values and end < len(tokens):
                    for length in range(1, self._max_prefix_length + 1):
                        if (value := node.prefix_values.get(tokens[end].key[:length])) is not None:
                            yield PhraseMatch(tokens[start : end + 1], value)
                            break

    def find_longest_matches(self, text: str) -> Iterator[PhraseMatch[T]]:
        """Yield the leftmost-longest matches that do not overlap."""
        previous_end = 0
        for match in {match.start: match for match in self.find_matches(text)}.values():
            if match.start >= previous_end:
                previous_end = match.end
                yield match

    def find_partial_match(self, text: str) -> int | None:
        """Return the offset of the first phrase that further words could complete."""
        tokens = tokenize_text(text)
        for start, token in enumerate(tokens):
            *_, (end, node) = self._walk_trie(tokens, start)
            if end == len(tokens) and (node.children or node.prefix_values):
                return token.start
        return None

    def _walk_trie(self, tokens: list[TextToken], index: int) -> Iterator[tuple[int, _TrieNode[T]]]:
        node: _TrieNode[T] | None = self._root
        while node is not None:
            yield index, node
            node = node.children.get(tokens[index].key) if index < len(tokens) else None
            index += 1
