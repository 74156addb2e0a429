"""The recogniser interface, and helpers for building a hypothesis."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.text.repetition import find_repetition_start, truncate_loop_in_word
from livesub.text.words import normalize_continuation, split_words
from livesub.v1.messages_pb2 import AttentionSlice

MAX_BYTES_PER_S = 22  # Of the UTF-8 text of speech that repeats a phrase.


@dataclass(frozen=True)
class Utterance:
    samples: Samples
    lang: str
    stable: str = ""  # The forced prefix of the text.
    hint: str = ""  # The rest of the previous hypothesis.
    stream: str = ""
    live: bool = False
    context: str = ""  # Preceding text, whose audio is not in `samples`.
    terms: Sequence[str] = ()  # Glossary terms for contextual biasing.
    language_start: int | None = None  # The index of the first sample for `Hypothesis.language_probability`.

    @property
    def max_tokens(self) -> int:
        """An upper bound for speech of this duration, in any script."""
        return 12 + 12 * len(self.samples) // SAMPLE_RATE


@dataclass(frozen=True)
class Hypothesis:
    words: list[str]
    # Set by a recogniser that has alignment heads: see AlignRequest.
    attention: AttentionSlice | None = None
    row_words: list[int] = field(default_factory=list)
    uncertainties: list[float] = field(default_factory=list)  # Per word, if available.
    is_end_confident: bool = False  # Whether the last token, which may be an end mark, has high probability.
    mean_log_prob: float = 0  # Of the tokens that were not forced.
    language_probability: float | None = None  # That the utterance's `lang` is spoken, if it costs little to know.


class Recogniser(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def needs_aligner(self) -> bool:
        """Whether its hypotheses lack attention, so that word times need a forced aligner."""

    @property
    def window_ms(self) -> int | None:
        """The audio of a long sentence to keep. None: all of it."""

    def supports_language(self, lang: str) -> bool: ...

    async def detect_language(self, samples: Samples) -> dict[str, float]:
        """Return probabilities by language code."""

    async def transcribe_utterance(self, utterance: Utterance) -> Hypothesis: ...


def build_words(stable: str, continuation: str, sample_count: int | None = None) -> list[str]:
    """Split a hypothesis into words, keeping those of `stable` unchanged and truncating a model's loop.

    A repetition is the speaker's if `sample_count` samples are long enough to say the text.
    """
    continuation = truncate_loop_in_word(normalize_continuation(stable, continuation))
    words = split_words(text := (stable + continuation).lstrip())
    can_be_spoken = sample_count and len(text.encode()) <= MAX_BYTES_PER_S * (sample_count / SAMPLE_RATE + 0.5)
    if not can_be_spoken and (repetition_start := find_repetition_start(words, repeat_count=4)) is not None:
        words = words[: max(repetition_start, len(split_words(stable)))]
    return words if any(map(str.isalnum, "".join(words))) else []


def compute_uncertainties(token_texts: Sequence[str], log_probs: Sequence[float], words: Sequence[str]) -> list[float]:
    """Return, per word, 1 minus the probability of its tokens. Punctuation is always uncertain, so it is excluded."""
    sums = [0.0] * (len(words) + 1)
    for text, log_prob, index in zip(token_texts, log_probs, map_tokens_to_words(token_texts, words), strict=True):
        sums[index] += log_prob if any(map(str.isalnum, text)) else 0
    return [1 - math.exp(log_prob) for log_prob in sums[:-1]]


def map_tokens_to_words(token_texts: Sequence[str], words: Sequence[str]) -> list[int]:
    """Return the index of the word in which each token starts, or `len(words)` for a token past the end."""

    def compute_offsets(texts: Sequence[str]) -> list[int]:
        return list(itertools.accumulate((len("".join(text.split())) for text in texts), initial=0))

    word_ends = compute_offsets(words)[1:]
    return [bisect.bisect_right(word_ends, start) for start in compute_offsets(token_texts)[:-1]]
