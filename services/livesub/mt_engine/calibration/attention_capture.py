"""Captures the attention of every head under teacher forcing, with the prompt that the service uses."""

import itertools
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from livesub.errors import UsageError
from livesub.models.decoding.decoding_state import Head
from livesub.mt_engine.calibration.scoring import AttentionSample
from livesub.mt_engine.calibration.sentence_pairs import SentencePair, Span, find_word_spans
from livesub.mt_engine.translator import Translator
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import DraftRequest, LanguagePair

MIN_SENTENCES = 10


def _build_request(pair: LanguagePair, sentence: SentencePair) -> DraftRequest:
    return DraftRequest(stream=" calibration", pair=pair, source=split_words(sentence.source), whole=True)


async def add_translations(translator: Translator, pair: LanguagePair, sentences: Sequence[SentencePair]) -> None:
    for sentence in tqdm(sentences, "translating", leave=False):
        async for draft in translator.generate_drafts(_build_request(pair, sentence)):
            sentence.target = " ".join("".join(token.text for token in draft.tokens).split())


async def capture_samples(
    translator: Translator, pair: LanguagePair, sentences: Sequence[SentencePair], heads: Sequence[Head]
) -> list[AttentionSample]:
    samples, linked_sentences = [], [sentence for sentence in sentences if sentence.links]
    for sentence in tqdm(linked_sentences, f"calibrating {translator.name}", leave=False):
        prompt, texts, rows = await translator.capture_attention(_build_request(pair, sentence), sentence.target, heads)
        column_spans = np.array(find_word_spans(sentence.source))[prompt.column_words]
        token_spans = np.array(_find_token_spans(texts, sentence.target)).reshape(-1, 2)
        correct = np.zeros((len(token_spans), len(column_spans)), bool)
        for source_span, target_span in sentence.links:
            correct |= _find_overlaps(token_spans, target_span)[:, None] & _find_overlaps(column_spans, source_span)
        if len(linked := np.flatnonzero(correct[: len(rows) - 1].any(1))):
            attention = np.array(rows, np.float16)
            samples.append(
                AttentionSample({"predicting": attention[linked], "own": attention[linked + 1]}, correct[linked])
            )
    if len(samples) < MIN_SENTENCES:
        raise UsageError(f"calibration needs {MIN_SENTENCES} sentences with linked words, not {len(samples)}")
    return samples


def _find_overlaps(spans: np.ndarray, other: Span) -> np.ndarray:
    mask: np.ndarray = (spans[:, 0] < other[1]) & (spans[:, 1] > other[0])
    return mask


def _find_token_spans(texts: Sequence[str], target: str) -> list[Span]:
    """Return each token's span in `target`. An empty or whitespace token gets that of the next character."""
    offsets = [offset for offset, char in enumerate(target) if not char.isspace()]
    counts = list(itertools.accumulate((len("".join(text.split())) for text in texts), initial=0))
    if counts[-1] != len(offsets):  # `target` has characters outside the vocabulary.
        return []
    return [
        (offsets[min(start, len(offsets) - 1)], offsets[min(max(start, end - 1), len(offsets) - 1)] + 1)
        for start, end in itertools.pairwise(counts)
    ]
