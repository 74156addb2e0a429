"""The acceptance rule of AlignAtt4LLM (Fuxa and Macháček, arXiv 2606.03967)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from livesub.policy.rules.base import Rule, StopPoint
from livesub.policy.rules.draft_view import DraftView
from livesub.v1.messages_pb2 import Word

MEDIAN_WIDTH = 7


@dataclass(frozen=True)
class AlignAtt4Llm(Rule):
    margin: int = 1
    min_peak_mass: float = 0
    min_accessible_mass: float = 0

    max_tokens = 16
    repetition_penalty = 1.05

    def select_source_words(self, words: Sequence[Word], stable_count: int) -> Sequence[Word]:
        return words

    def find_stop_point(self, draft: DraftView) -> StopPoint | None:
        if not len(draft.attention):
            return None
        # No word ends after the audio does, so every word is accessible. As in the paper's code,
        # punctuation tokens are excluded from this count but keep their attention columns.
        accessible_count = int((~draft.column_is_punctuation).sum())
        mass = draft.attention.mean(1)
        for index, peak in enumerate(find_peak_columns(draft.attention)):
            if peak >= accessible_count + self.margin:
                return StopPoint(index, "frontier")
            if mass[index, peak] < self.min_peak_mass:
                return StopPoint(index, "weak peak")
            if mass[index, :accessible_count].sum() < self.min_accessible_mass:
                return StopPoint(index, "provenance")
        return None


def find_peak_columns(attention: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return, per token, the argmax column of the standardised, median-filtered, head-averaged attention."""
    mean, squared_deviations = np.zeros((2, *attention.shape[1:]))
    scores = np.empty(attention.shape)
    for count, row in enumerate(attention, 1):  # Welford's algorithm, along the draft.
        delta = row - mean
        mean += delta / count
        squared_deviations += delta * (row - mean)
        scores[count - 1] = (row - mean) / np.maximum(np.sqrt(squared_deviations / count), 1e-6)
    padded = np.pad(scores, ((0, 0), (0, 0), (MEDIAN_WIDTH // 2,) * 2), mode="edge")
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(padded, MEDIAN_WIDTH, axis=2), axis=3)
    columns: NDArray[np.intp] = smoothed.mean(1).argmax(1)
    return columns
