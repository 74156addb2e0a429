"""Restores the letter case of text that is all in capitals or all in lower case, which models translate badly."""

import functools
from collections.abc import Sequence
from typing import Any

import regex

_WORD = regex.compile(
    r"(?P<initials>\b(?:\p{L}\.){2,})|(?P<unit>(?<=\d)\p{L}+)|\p{L}[\p{L}\p{M}]*(?P<clitic>['’]\p{L}{1,2}\b)?"
)
MAX_CACHED_WORDS = 20_000
MAX_RANK_RATIO = 0.5
MAX_WORD_TOKENS = 2  # A word of more tokens in either case is more often a name than not.
_LOWER_CASE_INITIALS = ("a.m.", "p.m.", "e.g.", "i.e.")
_INFLECTIONS = ("ed", "ing", "ly")


class Truecaser:
    """A vocabulary is built from frequent strings first, so a word's usual spelling has the fewest, earliest tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._choose_spelling = functools.lru_cache(MAX_CACHED_WORDS)(self._compare_spellings)

    def restore_case(self, words: Sequence[str]) -> list[str]:
        """Return `words` unchanged if they have both cases."""
        if not (text := "".join(words)).isupper() and not text.islower():
            return list(words)
        restored = [_WORD.sub(self._respell_word, word) for word in words]
        restored[0] = regex.sub(r"^\P{L}*\p{L}", lambda start: start[0].upper(), restored[0])
        return restored

    def _respell_word(self, word: regex.Match[str]) -> str:
        if word["initials"] or word["unit"]:
            return word[0].lower() if word["unit"] or word[0].lower() in _LOWER_CASE_INITIALS else word[0].upper()
        clitic = word["clitic"] or ""
        return self._choose_spelling(word[0].removesuffix(clitic).lower()) + clitic.lower()

    def _compare_spellings(self, word: str) -> str:
        if len(word) == 1:
            return "I" if word == "i" else word
        lower, title, upper = (
            self._tokenizer.encode(" " + spelling, add_special_tokens=False)
            for spelling in (word, word.capitalize(), word.upper())
        )
        if len(lower) == 1:  # Any word may start a sentence, so its capitalised form must be much more frequent.
            return word.capitalize() if len(title) == 1 and title[0] < MAX_RANK_RATIO * lower[0] else word
        if len(upper) == 1 and (len(title) > 1 or upper < title):
            return word.upper()
        is_name = len(title) < len(lower) or (len(title) == len(lower) and len(lower) > MAX_WORD_TOKENS)
        return word.capitalize() if is_name and not word.endswith(_INFLECTIONS) else word
