"""Contextual biasing of a recogniser towards a glossary of any size, without hallucinated terms.

The first pass has no terms. A second pass is prompted with the few terms that are phonetically similar to the first
hypothesis, and only its respelled words are kept.
"""

import asyncio
import bisect
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np
import regex

from livesub.asr.recogniser import Hypothesis, Utterance
from livesub.text.words import is_spaceless, split_words

MAX_PROMPT_TERMS = 3
MAX_SPAN_WORDS = 4  # A term may be misrecognised as this many words.
MIN_INDEXED_WORD_LENGTH = 4  # Shorter words of a term are not indexed individually.
MIN_CANDIDATE_SIMILARITY, MIN_RESPELLING_SIMILARITY = 0.66, 0.5
MIN_UNCERTAINTY = 0.1  # Words with lower uncertainty are not matched against terms.
_LEADING_PUNCTUATION, _TRAILING_PUNCTUATION = regex.compile(r"^[\s\p{P}]+"), regex.compile(r"[\s\p{P}]+$")
_PHONETIC_TABLE = str.maketrans("cqzywj", "kksivi")


async def transcribe_with_biasing(
    utterance: Utterance, transcribe: Callable[[Utterance], Awaitable[Hypothesis]]
) -> Hypothesis:
    """`transcribe` receives at most `MAX_PROMPT_TERMS` terms, the most similar first."""
    hypothesis = await transcribe(replace(utterance, terms=()))
    stable_count = len(split_words(utterance.stable))
    # Whisper transcribes noise as a single word, such as "music".
    if not utterance.terms or len(hypothesis.words) <= max(stable_count, 1):
        return hypothesis
    terms = await asyncio.to_thread(lambda: _get_index(tuple(utterance.terms)).find_terms(hypothesis, stable_count))
    if not terms:
        return hypothesis
    biased = await transcribe(replace(utterance, terms=terms, hint="".join(hypothesis.words[stable_count:])))
    for start, end, span in reversed(list(_find_respellings(hypothesis.words, biased.words, terms))):
        if start >= stable_count:
            hypothesis = _replace_words(hypothesis, start, end, biased.words[span], biased.uncertainties[span])
    return hypothesis


def _find_respellings(words: list[str], biased_words: list[str], terms: list[str]) -> Iterator[tuple[int, int, slice]]:
    """Yield the start and end of each run of `words` that became similar term words, and their `biased_words` span."""
    old_words, new_words = list(map(_strip_punctuation, words)), list(map(_strip_punctuation, biased_words))
    term_words = {_strip_punctuation(word) for term in terms for word in split_words(term)} - {""}
    for operation, start, end, new_start, new_end in SequenceMatcher(None, old_words, new_words).get_opcodes():
        if operation != "replace":
            continue
        runs = [(start, end, slice(new_start, new_end))]
        if end - start == new_end - new_start:
            runs = [(start + i, start + i + 1, slice(new_start + i, new_start + i + 1)) for i in range(end - start)]
        for start, end, span in runs:
            old, new = "".join(old_words[start:end]), "".join(new_words[span])
            similarity = _compute_similarity(_get_phonetic_key(old), _get_phonetic_key(new))
            # A Chinese character's code point does not indicate its pronunciation, so only lengths are compared.
            is_similar = similarity >= MIN_RESPELLING_SIMILARITY or (is_spaceless(new[:1]) and len(old) == len(new))
            if is_similar and term_words.issuperset(new_words[span]):
                yield start, end, span


def _replace_words(
    hypothesis: Hypothesis, start: int, end: int, words: list[str], uncertainties: list[float]
) -> Hypothesis:
    """`words` inherit the attention rows of the replaced words, and their outer punctuation, which a prompt alters."""
    old, row_words = "".join(hypothesis.words[start:end]), hypothesis.row_words
    words = [_LEADING_PUNCTUATION.sub("", words[0]), *words[1:]]
    words[-1] = _TRAILING_PUNCTUATION.sub("", words[-1]) + "".join(_TRAILING_PUNCTUATION.findall(old))
    words[0] = "".join(_LEADING_PUNCTUATION.findall(old)) + words[0]
    start_row, end_row = bisect.bisect_left(row_words, start), bisect.bisect_left(row_words, end)
    return replace(
        hypothesis,
        words=[*hypothesis.words[:start], *words, *hypothesis.words[end:]],
        uncertainties=[*hypothesis.uncertainties[:start], *uncertainties, *hypothesis.uncertainties[end:]],
        row_words=[
            *row_words[:start_row],
            *(start + row * len(words) // (end_row - start_row) for row in range(end_row - start_row)),
            *(index + len(words) - (end - start) for index in row_words[end_row:]),
        ],
    )


class _TermIndex:
    """An inverted index from phonetic bigrams to terms, and to the long words of each term."""

    def __init__(self, terms: Sequence[str]) -> None:
        self._entries: list[tuple[str, str, str]] = []  # Phonetic key, spelling, term.
        postings = defaultdict(list)
        for term in terms:
            words = [word for word in map(_strip_punctuation, term.split()) if len(word) >= MIN_INDEXED_WORD_LENGTH]
            for spelling in dict.fromkeys([_strip_punctuation(term), *words]):
                for bigram in _get_bigrams(key := _get_phonetic_key(spelling)):
                    postings[bigram].append(len(self._entries))
                self._entries.append((key, spelling, term))
        self._postings = {bigram: np.array(indices) for bigram, indices in postings.items()}
        self._bigram_counts = np.array([len(key) + 1 for key, _, _ in self._entries])

    def find_terms(self, hypothesis: Hypothesis, stable_count: int) -> list[str]:
        """Return the terms most similar to a run of words that ends in an unstable word, but spelled differently."""
        words, text = list(map(_strip_punctuation, hypothesis.words)), "".join(hypothesis.words)
        scores: dict[str, float] = {}
        for end in range(stable_count + 1, len(words) + 1):
            for start in range(max(0, end - MAX_SPAN_WORDS), end):
                if max(hypothesis.uncertainties[max(start, stable_count) : end], default=1) < MIN_UNCERTAINTY:
                    continue
                key = _get_phonetic_key("".join(words[start:end]))
                for term_key, spelling, term in self._find_nearest_entries(key):
                    # A lower-case word or a phrase may have a suffix, but "Sarah" does not match "Sara".
                    is_present = spelling in words or (term in text and (term == term.lower() or " " in term))
                    if not is_present and (score := _compute_similarity(key, term_key)) >= MIN_CANDIDATE_SIMILARITY:
                        scores[term] = max(score, scores.get(term, 0))
        return sorted(scores, key=lambda term: -scores[term])[:MAX_PROMPT_TERMS]

    def _find_nearest_entries(self, key: str) -> list[tuple[str, str, str]]:
        if not (postings := [self._postings[bigram] for bigram in _get_bigrams(key) if bigram in self._postings]):
            return []
        indices, shared_counts = np.unique(np.concatenate(postings), return_counts=True)
        order = np.argsort(-shared_counts / (self._bigram_counts[indices] + len(key) + 1), kind="stable")
        return [self._entries[index] for index in indices[order[:MAX_PROMPT_TERMS]]]


_get_index = functools.lru_cache(maxsize=32)(_TermIndex)


def _strip_punctuation(text: str) -> str:
    return "".join(char for char in text if unicodedata.category(char)[0] in "LMN")


def _get_phonetic_key(letters: str) -> str:
    """Remove case, accents and double letters, and merge Latin letters with similar pronunciation."""
    normalized = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", letters.casefold()))
    return re.sub(r"(.)\1+", r"\1", normalized.replace("ph", "f").translate(_PHONETIC_TABLE))


def _get_bigrams(key: str) -> set[str]:
    return {f" {key} "[offset : offset + 2] for offset in range(len(key) + 1)}


def _compute_similarity(first: str, second: str) -> float:
    """Return the Ratcliff-Obershelp ratio, for which the thresholds are tuned. It is not an edit distance."""
    return SequenceMatcher(None, first, second, autojunk=False).ratio()
