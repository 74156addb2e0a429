"""Replaces what a model would alter with what it copies, and restores it in the model's output."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import regex

from livesub.text.numbers import AMOUNT

_ASCII_PUNCTUATION = str.maketrans("‘’‚“”„«»–—‑", '\'\'\'"""""---')
_ASCII_LETTERS = str.maketrans("ŁłØøĐđıÞþðÆæŒœ", "LlOoDdiTtdAaOo")
_LATIN_WORD = regex.compile(r"[\p{Latin}\p{M}]+")
_STRING = regex.compile(r"""[^\s.,;:!?()"']+(?:[.,]\d+)*""")


class Placeholders:
    """For one source sentence. `is_known` tells whether the model can be given a character."""

    def __init__(self, words: Sequence[str], is_known: Callable[[str], bool], replaces_amounts: bool = True) -> None:
        self._is_known, self._replaces_amounts, self._source = is_known, replaces_amounts, "".join(words)
        self._substitutes: dict[str, str] = {}  # By original.
        self._numbers = (number for number in map(str, itertools.count(417, 14)) if number not in self._source)
        self.words = [self._replace_word(word) for word in self._join_unknown_words(words)]

    def replace_originals(self, text: str) -> str:
        """Convert restored output back to what the model generated."""
        if not self._substitutes:
            return text
        return str(_compile_alternatives(self._substitutes).sub(lambda match: self._substitutes[match[0]], text))

    def restore_tokens(self, texts: Sequence[str]) -> list[str]:
        """Return as many token texts. An original goes in the last token of its substitute."""
        if not self._substitutes:
            return list(texts)
        originals, characters = {value: key for key, value in self._substitutes.items()}, list("".join(texts))
        for match in _compile_alternatives(originals).finditer("".join(texts)):
            characters[match.start() : match.end()] = [""] * (len(match[0]) - 1) + [originals[match[0]]]
        offsets = itertools.accumulate(map(len, texts), initial=0)
        return ["".join(characters[start:end]) for start, end in itertools.pairwise(offsets)]

    def _replace_word(self, word: str) -> str:
        if self._replaces_amounts:
            word = AMOUNT.sub(lambda amount: self._assign_number(amount[0]), word)
        word = "".join(char if self._is_known(char) else char.translate(_ASCII_PUNCTUATION) for char in word)
        return str(_STRING.sub(self._replace_string, _LATIN_WORD.sub(self._remove_accents, word)))

    def _remove_accents(self, word: regex.Match[str]) -> str:
        if all(map(self._is_known, word[0])):
            return str(word[0])
        plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", word[0])).translate(_ASCII_LETTERS)
        if not all(map(self._is_known, plain)):
            return str(word[0])
        if plain in self._source or (plain in self._substitutes.values() and word[0] not in self._substitutes):
            return self._assign_number(word[0])
        return self._substitutes.setdefault(word[0], plain)

    def _replace_string(self, string: regex.Match[str]) -> str:
        if all(map(self._is_known, string[0])):
            return str(string[0])
        return self._assign_number("".join(self.restore_tokens([string[0]])))

    def _assign_number(self, original: str) -> str:
        if original not in self._substitutes:
            self._substitutes[original] = next(self._numbers)
        return self._substitutes[original]

    def _join_unknown_words(self, words: Sequence[str]) -> list[str]:
        """Keep the word count, but move each run of unknown characters of a spaceless script into its last word."""
        joined = list(words)
        for index, word in enumerate(words[1:], 1):
            if not word[:1].isspace() and not all(map(self._is_known, word)):
                joined[index - 1 : index + 1] = "", joined[index - 1] + word
        return joined


def _compile_alternatives(strings: Iterable[str]) -> regex.Pattern[str]:
    """Match any of `strings`, except inside a longer number."""
    return regex.compile(r"(?<!\d)\L<strings>(?!\d)", strings=list(strings))
