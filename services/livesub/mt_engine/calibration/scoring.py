"""Translation Score: how often the argmax of a head's attention to the source is the word being translated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Query = Literal["own", "predicting"]
QUERIES: tuple[Query, ...] = ("predicting", "own")
TOP_HEAD_COUNT = 8
MIN_SCORE = 0.3  # Chance is about 0.1.
MAX_CROSS_VALIDATION_LOSS = 0.05


@dataclass(frozen=True)
class AttentionSample:
    """The linked target tokens of one sentence."""

    attention: dict[Query, NDArray[np.float16]]  # [token, head, source column]
    correct_columns: NDArray[np.bool_]  # [token, source column]

    def compute_hit_rates(self, columns: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return, per head, the fraction of tokens for which `columns` [token, head] is correct."""
        rates: NDArray[np.float64] = np.take_along_axis(self.correct_columns, columns, 1).mean(0)
        return rates


@dataclass(frozen=True)
class Ranking:
    query: Query
    scores: NDArray[np.float64]  # Per head.
    best_indices: list[int]  # The top heads that reach MIN_SCORE.
    shared_head_count: int  # The top heads that both halves of the samples select.
    stable: bool


def rank_heads(samples: Sequence[AttentionSample]) -> Ranking:
    """Prefer the predicting query, which is available one step earlier, unless the token's own scores much higher."""
    hit_rates = {
        query: np.array([sample.compute_hit_rates(sample.attention[query].argmax(2)) for sample in samples])
        for query in QUERIES
    }
    top_score = {query: np.sort(rates.mean(0))[-TOP_HEAD_COUNT:].mean() for query, rates in hit_rates.items()}
    query: Query = "own" if top_score["own"] > top_score["predicting"] + 0.1 else "predicting"
    scores, even, odd = (hit_rates[query][subset].mean(0) for subset in (np.s_[:], np.s_[::2], np.s_[1::2]))
    best_indices = [index for index in _find_top_heads(scores) if scores[index] >= MIN_SCORE]
    # Heads with similar scores may swap ranks, so stability is measured by the score lost on the other half.
    loss = max(
        test[_find_top_heads(test)].mean() - test[_find_top_heads(train)].mean()
        for train, test in [(even, odd), (odd, even)]
    )
    shared_head_count = len(set(_find_top_heads(even)) & set(_find_top_heads(odd)))
    return Ranking(query, scores, best_indices, shared_head_count, bool(loss <= MAX_CROSS_VALIDATION_LOSS))


def compute_accuracy(samples: Sequence[AttentionSample], query: Query, heads: Sequence[int]) -> float:
    """Return the accuracy, over all linked tokens, of the argmax of the mean of `heads`, which a rule uses."""
    peaks = [sample.attention[query][:, heads].mean(1, dtype=np.float32).argmax(1)[:, None] for sample in samples]
    rates = [sample.compute_hit_rates(peak)[0] for sample, peak in zip(samples, peaks, strict=True)]
    return float(np.average(rates, weights=[len(sample.correct_columns) for sample in samples]))


def _find_top_heads(scores: NDArray[np.float64]) -> list[int]:
    return [int(index) for index in np.argsort(-scores, kind="stable")[:TOP_HEAD_COUNT]]
