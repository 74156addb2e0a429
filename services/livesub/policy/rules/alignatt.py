"""The default rule: defer a token that attends near the end of the source, the sooner the lower its probability."""

from dataclasses import dataclass

import numpy as np

from livesub.policy.rules.base import Rule, StopPoint
from livesub.policy.rules.boundaries import is_ellipsis
from livesub.policy.rules.draft_view import DraftView

PROXIMITY_DECAY_WORDS = 2  # Proximity falls to 1/e at this distance from the last source word.
UNCERTAINTY_WEIGHT, LAST_WORD_WEIGHT = 0.9, 0.3
MAX_RISK = 0.95  # Above UNCERTAINTY_WEIGHT, so that uncertainty alone never defers a token indefinitely.


@dataclass(frozen=True)
class AlignAtt(Rule):
    margin: int = 0  # Additional lag, in source words.

    # Models hallucinate an ending for an unfinished sentence, and reorder words to fit it. An ellipsis reduces that.
    source_suffix = "..."

    def can_commit(self, word_count: int, max_source_index: int) -> bool:
        return max_source_index + self.margin < word_count - 1  # Otherwise the proximity is at least 1.

    def find_stop_point(self, draft: DraftView) -> StopPoint | None:
        mass = draft.compute_word_mass()
        max_source_index = np.maximum.accumulate(np.maximum(mass.argmax(1), draft.max_source_index))
        proximity = np.exp((max_source_index + self.margin - (len(draft.source) - 1)) / PROXIMITY_DECAY_WORDS)
        frontier_risk = proximity + LAST_WORD_WEIGHT * mass[:, -1]
        uncertainty = 1 - np.exp(np.maximum(draft.log_probs[: len(mass)], -3))
        for index, text in enumerate(draft.texts[: len(mass)]):
            if is_ellipsis(text):
                return StopPoint(index, "end of draft")
            if frontier_risk[index] > MAX_RISK:
                return StopPoint(index, "frontier")
            if frontier_risk[index] + UNCERTAINTY_WEIGHT * uncertainty[index] > MAX_RISK:
                return StopPoint(index, "doubt")
        return None
