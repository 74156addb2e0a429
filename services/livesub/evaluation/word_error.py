"""Word error rate, ignoring case and punctuation."""

import regex
from rapidfuzz.distance import Levenshtein

from livesub.text.words import split_words


def normalize_words(text: str) -> list[str]:
    unpunctuated = regex.sub(r"[^\w\s']", " ", text.casefold().replace("’", "'"))
    return [word.strip() for word in split_words(unpunctuated)]


def compute_word_error_rate(*pairs: tuple[str, str]) -> float:
    """Return the rate in percent over `pairs` of a reference and a hypothesis."""
    words = [(normalize_words(reference), normalize_words(hypothesis)) for reference, hypothesis in pairs]
    edit_count = sum(Levenshtein.distance(*pair) for pair in words)
    return 100 * edit_count / max(sum(len(reference) for reference, _ in words), 1)
