import itertools

import numpy as np
import pytest

from livesub.aligner.dtw import find_start_frames


@pytest.mark.parametrize("seed", range(10))
def test_path_score_matches_exhaustive_search(seed):
    scores = np.random.default_rng(seed).random((4, 7))

    def score_path(starts):
        return sum(scores[row, start:end].sum() for row, (start, end) in enumerate(itertools.pairwise([*starts, 7])))

    expected = max(score_path([0, *starts]) for starts in itertools.combinations_with_replacement(range(8), 3))
    assert score_path(find_start_frames(scores)) == pytest.approx(expected)
