"""Detection of repeated n-grams in model output."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import regex

from livesub.text.words import SPACELESS

MAX_PHRASE_WORDS = 24
_LOOP_IN_WORD = regex.compile(r"(?i)(\p{L}[^\s\d]{1,30}?)\1{3,}\S*")


class Repetition(NamedTuple):
    start: int  # The index of the first copy.
    size: int
    copy_count: int


def normalize_word(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold())) or word


def find_loop_in_word(text: str) -> int | None:
    """Return the offset of four consecutive copies of a substring inside a word, as in "re-re-re-re-do"."""
    return next((loop.start() for loop in _LOOP_IN_WORD.finditer(text) if not SPACELESS.search(loop[0])), None)


def truncate_loop_in_word(text: str) -> str:
    """End any word that contains such a loop at the second copy."""
    return str(_LOOP_IN_WORD.sub(lambda loop: loop[0] if SPACELESS.search(loop[0]) else (loop[1] * 2).strip("-"), text))


def find_repetition(words: Sequence[str], min_count: int, min_word_count: int) -> Repetition | None:
    """Find the phrase with the earliest second copy among those that occur `min_count` times in a row.

    A phrase of one word needs `min_word_count` copies, which is not less.
    """
    normalized, repetitions = [normalize_word(word) for word in words], []
    for size in range(1, min(MAX_PHRASE_WORDS, len(normalized) // min_count) + 1):
        index = size
        for is_equal, run in itertools.groupby(map(operator.eq, normalized[size:], normalized)):
            count = 1 + (length := len(list(run))) // size
            if is_equal and count >= (min_word_count if size == 1 else min_count):
                repetitions.append(Repetition(index - size, size, count))
                break
            index += length
    return min(repetitions, key=lambda repetition: repetition.start + repetition.size, default=None)


def find_repetition_start(words: Sequence[str], repeat_count: int) -> int | None:
    """Return the index of the second copy of the first phrase that occurs `repeat_count` times in a row.

    A single word needs one more copy, because "very very" is ordinary speech.
    """
    repetition = find_repetition(words, repeat_count, repeat_count + 1)
    return repetition.start + repetition.size if repetition else None
