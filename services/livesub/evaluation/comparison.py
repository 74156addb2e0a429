"""The BLEU difference between a run and a baseline curve at equal lag."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sacrebleu import BLEU

from livesub.evaluation.scores import Scores

RESAMPLE_COUNT = 1000


def estimate_bleu_gain(run: Scores, curve: Sequence[Scores]) -> tuple[float, float, float] | None:
    """Return the gain of `run` over the linear interpolation of `curve`, and its 95% paired bootstrap interval.

    Sentences are resampled. Return None if `curve` does not span the run's lag.
    """
    runs = [(np.array(scores.bleu_counts), np.array(scores.lags_ms)) for scores in (run, *curve)]

    def compute_points(indices: NDArray[np.intp]) -> list[tuple[float, float]]:
        return [
            (float(np.nanmean(lags[indices])), _compute_bleu(counts[indices].sum(0).tolist())) for counts, lags in runs
        ]

    def compute_gain(indices: NDArray[np.intp]) -> float:
        (lag, bleu), *curve_points = compute_points(indices)
        lags, bleus = np.array(sorted(curve_points)).T
        return bleu - float(np.interp(lag, lags, bleus))

    all_indices = np.arange(len(run.lags_ms))
    lag, *curve_lags = (lag for lag, _ in compute_points(all_indices))
    if not curve_lags or not min(curve_lags) <= lag <= max(curve_lags):
        return None
    samples = np.random.default_rng(0).choice(all_indices, (RESAMPLE_COUNT, len(all_indices)))
    low, high = np.percentile([compute_gain(sample) for sample in samples], [2.5, 97.5])
    return compute_gain(all_indices), float(low), float(high)


def _compute_bleu(counts: list[int]) -> float:
    return float(BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], smooth_method="exp").score)
