"""The forced aligner interface, and the mapping from its words to those of a request."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from livesub.errors import LivesubError
from livesub.messages.audio import Samples
from livesub.v1.messages_pb2 import AlignRequest, Word


class AlignedWord(NamedTuple):
    """A word as the aligner segments and normalises it. Times are relative to the start of the audio."""

    text: str
    start_ms: int
    end_ms: int


class ForcedAligner(Protocol):
    @property
    def name(self) -> str: ...

    def supports_language(self, lang: str) -> bool: ...

    async def align_words(self, samples: Samples, lang: str, words: Sequence[str], live: bool) -> list[AlignedWord]:
        """At least one word is non-empty after `normalize_word`. Only live requests may be batched."""


class NoAlignerError(LivesubError):
    """No aligner is named, and no catalogue entry is usable."""


def normalize_word(word: str) -> str:
    """Keep what the aligner accepts: letters, digits and straight apostrophes. "3.5%" becomes "35"."""
    return "".join(char for char in word if char == "'" or unicodedata.category(char)[0] in "LN")


def assign_word_times(request: AlignRequest, aligned_words: Sequence[AlignedWord]) -> list[Word]:
    """Match the request's words to `aligned_words` by character. The times are monotonic and within its audio.

    Words inside one aligned word divide its duration. A word that normalises to nothing has zero duration.
    """
    char_times = [
        (start + (end - start) * index // len(text), start + (end - start) * (index + 1) // len(text))
        for text, start, end in aligned_words
        for index in range(len(text))
    ]
    offsets = list(itertools.accumulate((len(normalize_word(word)) for word in request.words), initial=0))
    # The lengths differ only if the aligner normalised the text further, as its Japanese word splitter does.
    offsets = [offset * len(char_times) // max(offsets[-1], 1) for offset in offsets]
    words, end_ms = [], request.start_ms
    for text, (start, end) in zip(request.words, itertools.pairwise(offsets), strict=True):
        start_ms = end_ms
        if start < end:
            start_ms = min(max(end_ms, request.start_ms + char_times[start][0]), request.end_ms)
            end_ms = min(max(start_ms, request.start_ms + char_times[end - 1][1]), request.end_ms)
        words.append(Word(text=text, start_ms=start_ms, end_ms=end_ms))
    return words
