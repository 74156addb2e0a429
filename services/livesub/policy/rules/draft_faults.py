"""Recognises drafts that are not translations: loops, copies of the source, and text that attends to no source."""

from collections.abc import Sequence

import regex
from numpy.lib.stride_tricks import sliding_window_view

from livesub.policy.rules.draft_view import DraftView
from livesub.text.repetition import Repetition, find_repetition, normalize_word
from livesub.text.words import split_words

MIN_COPIED_WORDS, MIN_COPIED_SHARE = 3, 0.7  # Of the words in lower case, since names are rightly copied.
UNSUPPORTED_WINDOW_TOKENS, WINDOW_TOLERANCE = 6, 0.7  # Such a run may have this share of the minimum attention.
MIN_OMITTED_WORDS, MIN_OMITTED_SHARE = 6, 0.25
_END_MARK = regex.compile(r"\p{Sentence_Terminal}\p{P}*$")
_LIST_SEPARATORS = ",;，、"


def is_pure_copy(text: str, source: Sequence[str]) -> bool:
    words = [normalize_word(word) for word in split_words(text)]
    return any(map(str.islower, text)) and set(words) <= set(map(normalize_word, source))


def is_untranslated(text: str, source: Sequence[str]) -> bool:
    words, source_words = [word for word in text.split() if word.islower()], set(map(normalize_word, source))
    copied_count = sum(normalize_word(word) in source_words for word in words)
    return copied_count >= max(MIN_COPIED_WORDS, MIN_COPIED_SHARE * len(words))


def is_unsupported(draft: DraftView, token_count: int, min_count: int = 1) -> bool:
    """Whether the first `token_count` tokens, or a run of them, attend too little to the source."""
    if len(rows := draft.attention[:token_count]) < min_count:
        return False
    mass = rows.mean(1).sum(1)
    windows = sliding_window_view(mass, min(len(mass), UNSUPPORTED_WINDOW_TOKENS))
    return bool(min(mass.mean(), windows.mean(1).min() / WINDOW_TOLERANCE) < draft.min_source_attention)


def find_omitted_words(source: Sequence[str], max_source_index: int) -> list[str]:
    """Return the words that a translation which ended early left out: after an end mark, or a large part."""
    for index in range(max_source_index, len(source) - 2):
        if _END_MARK.search(source[index]):
            return list(source[index + 1 :])
    rest = list(source[max_source_index + 1 :])
    return rest if len(rest) >= max(MIN_OMITTED_WORDS, MIN_OMITTED_SHARE * len(source)) else []


def find_surplus_copies(words: Sequence[str], source: Sequence[str]) -> Repetition | None:
    """Find a phrase in `words` that has more copies than `source` explains, and return the surplus copies.

    A speaker's repetition explains as many copies, and so does a list, whose items may have the same translation.
    """
    allowed_count = max(2, 1 + sum(word.rstrip().endswith(tuple(_LIST_SEPARATORS)) for word in source))
    if spoken := find_repetition(source, 3, 3):
        while longer := find_repetition(source, spoken.copy_count + 1, spoken.copy_count + 1):
            spoken = longer
        allowed_count = max(spoken.copy_count, allowed_count)
    if not (repetition := find_repetition(words, allowed_count + 1, max(allowed_count + 1, 4))):
        return None
    start, size, count = repetition
    return Repetition(start + allowed_count * size, size, count - allowed_count)
