"""Word boundaries among tokens: the only valid commit points. In a spaceless script, each character is a word."""

import unicodedata
from collections.abc import Sequence

from livesub.text.words import is_spaceless


def find_word_starts(texts: Sequence[str]) -> list[int]:
    """Return the indices, other than 0, of the tokens that start a word."""
    return [index for index in range(1, len(texts)) if _starts_word(texts[index - 1], texts[index])]


def round_down_to_word(texts: Sequence[str], token_count: int) -> int:
    """Reduce `token_count` to the tokens of complete words. A word is complete once the next one has started."""
    return max(find_word_starts(texts[: token_count + 1]), default=0)


def is_ellipsis(text: str) -> bool:
    return ".." in text or "…" in text


def _starts_word(previous: str, text: str) -> bool:
    if not previous or previous[-1].isspace() or unicodedata.category(previous[-1]) in ("Ps", "Pi"):
        return False
    if is_ellipsis(text) and not text[0].isalnum():
        return True
    if not text:  # The first bytes of a multi-byte character.
        return is_spaceless(previous[-1])
    return text[0].isspace() or (text[0].isalnum() and (is_spaceless(previous[-1]) or is_spaceless(text[0])))
