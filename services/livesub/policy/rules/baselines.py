"""Baseline rules, which do not use attention."""

import itertools
from dataclasses import dataclass

from livesub.policy.rules.base import Rule, StopPoint
from livesub.policy.rules.boundaries import find_word_starts
from livesub.policy.rules.draft_view import DraftView


@dataclass(frozen=True)
class HoldN(Rule):
    """Defer the last `word_count` words of the draft."""

    word_count: int
    uses_attention = False

    def find_stop_point(self, draft: DraftView) -> StopPoint | None:
        starts = [0, *find_word_starts(draft.texts), len(draft.texts)]
        return StopPoint(starts[max(0, len(starts) - 1 - self.word_count)], "hold")


class LocalAgreement(Rule):
    """Commit the common prefix of two consecutive drafts."""

    uses_attention = False

    def find_stop_point(self, draft: DraftView) -> StopPoint | None:
        for index, prefix in enumerate(itertools.accumulate(draft.texts)):
            if not draft.previous_text.lstrip().startswith(prefix.lstrip()):
                return StopPoint(index, "disagreement")
        return None
