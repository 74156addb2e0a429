"""Maps video segments to session time. Times named `*_ms` are on the session's clock."""

import math
from collections import deque
from dataclasses import dataclass, replace

from livesub.messages.pts import PTS_MODULUS, PTS_PER_MS, subtract_timestamps
from livesub.v1.messages_pb2 import Anchor

TOLERANCE_MS = 500  # A playlist's durations may be rounded to whole seconds.
MAX_PACKAGER_LEAD_MS = 10_000  # How far the packager may be ahead of the session's received audio.
MAX_STALL_MS = 30_000
MAX_ANCHORS = 1000


@dataclass(frozen=True)
class TimelineInterval:
    """A part of a segment with a constant offset between session time and video time."""

    start_ms: int
    end_ms: int
    segment_start_ms: int  # The segment's start under this interval's offset.


class Timeline:
    def __init__(self) -> None:
        self.anchors: deque[Anchor] = deque(maxlen=MAX_ANCHORS)
        self.position_ms = 0  # The end of the last mapped segment.
        self._next_pts: int | None = None

    def map_segment(self, pts: int, duration_ms: int, received_ms: int, estimate_ms: int) -> list[TimelineInterval]:
        """Return the next segment's intervals, or none if the session did not receive its audio.

        A restarted sender may repeat timestamps, so several anchors can match. Of the matches after `position_ms`,
        this selects the one that continues the previous segment or, after a jump, the nearest to `estimate_ms`.
        """
        continues = self._next_pts is not None and abs(_get_delta_ms(self._next_pts, pts)) <= TOLERANCE_MS
        estimate_ms = self.position_ms if continues else estimate_ms
        self._next_pts = pts + duration_ms * PTS_PER_MS
        anchor_ends = [*(anchor.audio_ms for anchor in self.anchors), received_ms + MAX_PACKAGER_LEAD_MS][1:]
        matches = []
        for anchor, end_ms in zip(self.anchors, anchor_ends, strict=True):
            near_ms = min(max(estimate_ms, anchor.audio_ms), end_ms)  # One anchor may span many PTS periods.
            start_ms = near_ms + _get_delta_ms(anchor.pts + (near_ms - anchor.audio_ms) * PTS_PER_MS, pts)
            match = TimelineInterval(max(start_ms, anchor.audio_ms), min(start_ms + duration_ms, end_ms), start_ms)
            if match.end_ms > max(match.start_ms, self.position_ms):
                matches.append(match)
        if not matches:
            return []

        def get_distance(match: TimelineInterval) -> float:
            is_past = match.start_ms < self.position_ms - TOLERANCE_MS
            return math.inf if is_past else abs(match.segment_start_ms - estimate_ms)

        best = min(matches, key=get_distance)
        intervals = [best]
        for match in reversed(matches[: matches.index(best)]):
            if _is_forward_jump(match, intervals[0]):
                intervals.insert(0, match)
        for match in matches[matches.index(best) + 1 :]:
            last, offset_ms = intervals[-1], match.start_ms - match.segment_start_ms
            # A stalled feed is padded with silence, after which its timestamps jump back to where it stalled.
            resumes = continues and match.start_ms in anchor_ends and match.start_ms - last.end_ms < MAX_STALL_MS
            if resumes or _is_forward_jump(last, match):
                intervals[-1:] = [replace(last, end_ms=min(last.end_ms, last.segment_start_ms + offset_ms)), match]
        if continues and intervals[0].start_ms - self.position_ms <= TOLERANCE_MS:
            intervals[0] = replace(intervals[0], start_ms=self.position_ms)  # Closes a gap caused by rounding.
        self.position_ms = intervals[-1].end_ms
        return intervals


def _is_forward_jump(earlier: TimelineInterval, later: TimelineInterval) -> bool:
    """Whether both are parts of one segment, separated by audio that the feed lost."""
    return (
        earlier.end_ms == later.start_ms
        and earlier.end_ms - earlier.segment_start_ms <= later.start_ms - later.segment_start_ms
    )


def _get_delta_ms(from_pts: int, to_pts: int) -> int:
    return round(subtract_timestamps(to_pts, from_pts, PTS_MODULUS) / PTS_PER_MS)
