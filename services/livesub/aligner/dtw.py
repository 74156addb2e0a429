"""Word boundaries by dynamic time warping over a recogniser's attention to the audio."""

import numpy as np
from numpy.typing import NDArray

from livesub.messages.attention_slices import unpack_attention
from livesub.v1.messages_pb2 import AlignRequest


def find_start_frames(scores: NDArray[np.floating]) -> list[int]:
    """Partition the frames of `scores` [row, frame] among the rows in order, maximising the sum. A row may get 0."""
    row_count, frame_count = scores.shape
    prefix_sums = np.pad(scores.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))
    best = prefix_sums[0]  # best[f]: the maximum sum for the frames before f, over the rows so far.
    start_scores = []
    for row in range(1, row_count):
        start_scores.append(best - prefix_sums[row])
        best = prefix_sums[row] + np.maximum.accumulate(start_scores[-1])
    starts = [frame_count]
    for row_scores in reversed(start_scores):
        starts.append(int(row_scores[: starts[-1] + 1].argmax()))
    return [0, *reversed(starts[1:])]


def find_word_boundaries(request: AlignRequest) -> tuple[list[int], int]:
    """Return each word's start frame followed by the last word's end frame, and the frame count."""
    scores = unpack_attention(request.attention).mean(1)
    starts = np.array([*find_start_frames(scores), scores.shape[1]])
    return starts[np.searchsorted(request.row_words, range(len(request.words) + 1))].tolist(), scores.shape[1]
