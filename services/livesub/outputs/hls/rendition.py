"""The delay buffer and sliding window of one media playlist. Times named `*_at` are on the monotonic clock."""

from collections import deque
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from livesub.outputs.hls.origin_client import SegmentTimestamps
from livesub.outputs.hls.playlists import MediaPlaylist, Segment

MIN_TARGET_DURATIONS = 3  # The minimum length of a live playlist (RFC 8216).
MAX_WINDOW_SEGMENTS, MAX_DELAYED_SEGMENTS = 300, 1000


@dataclass
class DelayedSegment:
    segment: Segment  # With the published sequence numbers, which equal the origin's until its packager restarts.
    complete_at: float
    timestamps: SegmentTimestamps | None = None
    needs_subtitles: bool = True


class Rendition:
    def __init__(self, delay_s: float) -> None:
        self._delay_s = delay_s
        self.origin = MediaPlaylist(1, (), [])
        self.delayed: deque[DelayedSegment] = deque(maxlen=MAX_DELAYED_SEGMENTS)
        self.window: deque[Segment] = deque(maxlen=MAX_WINDOW_SEGMENTS)
        self.updated_at = 0.0  # When the origin last added a segment.
        self.is_origin_too_short = False
        self._latest: Segment | None = None
        self._sequence_offset = 0

    @property
    def min_window_s(self) -> int:
        return MIN_TARGET_DURATIONS * self.origin.target_duration_s

    @property
    def min_origin_window_s(self) -> float:
        """How long the origin must keep listing a segment."""
        return self._delay_s + self.min_window_s

    @property
    def is_drained(self) -> bool:
        """Whether the origin's latest segment is published."""
        return self._latest is (self.window[-1] if self.window else None)

    def update_origin(self, playlist: MediaPlaylist, now: float) -> list[DelayedSegment]:
        """Return the segments that are new in `playlist`. The caller appends them to `delayed`."""
        known, listed = self.origin.segments, playlist.segments
        restarted = bool(known and listed) and _has_restarted(self.origin, playlist)
        continues = bool(known) and not restarted
        if not listed or (continues and listed[-1].sequence < known[-1].sequence):
            return []  # A stale copy from a cache.
        self.origin = playlist
        added = [segment for segment in listed if not continues or segment.sequence > known[-1].sequence]
        if continues and listed[0].sequence > known[0].sequence:
            listed_s = sum(segment.duration_s for segment in listed)
            self.is_origin_too_short = listed_s + playlist.target_duration_s / 2 < self.min_origin_window_s
        if not added:
            return []
        discontinuity_offset = 0
        if self._latest and restarted:
            self._sequence_offset = self._latest.sequence + 1 - added[0].sequence
            discontinuity_offset = self._latest.discontinuity_sequence + 1 - added[0].discontinuity_sequence
        elif self._latest:  # Some packagers stop counting a discontinuity once it has left their window.
            overlap = listed[-len(added) - 1] if len(added) < len(listed) else known[-1]
            origin_sequence = min(overlap.discontinuity_sequence, added[0].discontinuity_sequence)
            discontinuity_offset = self._latest.discontinuity_sequence - origin_sequence
        latest_first: list[DelayedSegment] = []
        age_s = 0.0
        for segment in reversed(added[-MAX_DELAYED_SEGMENTS:]):
            renumbered = replace(
                segment,
                sequence=segment.sequence + self._sequence_offset,
                discontinuity_sequence=segment.discontinuity_sequence + discontinuity_offset,
            )
            latest_first.append(DelayedSegment(renumbered, now - age_s))
            age_s += segment.duration_s
            if not known and age_s > self.min_origin_window_s + playlist.target_duration_s:
                break
        self._latest, self.updated_at = latest_first[0].segment, now
        return latest_first[::-1]

    def release_segments(self, now: float) -> list[DelayedSegment]:
        """Move the due segments into `window` and return them. Evict those that the origin no longer lists."""
        due = []
        while self.delayed and self.delayed[0].complete_at + self._delay_s <= now:
            due.append(self.delayed.popleft())
            if self.window and due[-1].segment.sequence != self.window[-1].sequence + 1:
                self.window.clear()  # A playlist's sequence numbers must be contiguous.
            self.window.append(due[-1].segment)
        if due:
            min_sequence = self.origin.segments[0].sequence + self._sequence_offset
            excess_s = sum(segment.duration_s for segment in self.window) - self.min_window_s
            while self.window[0].sequence < min_sequence and self.window[0].duration_s <= excess_s:
                excess_s -= self.window.popleft().duration_s
        return due


def _has_restarted(before: MediaPlaylist, after: MediaPlaylist) -> bool:
    """Whether the sequence numbers decreased by more than a window, or now identify different files."""
    if after.segments[-1].sequence < before.segments[0].sequence:
        return True
    shared = max(before.segments[0].sequence, after.segments[0].sequence)
    if shared > before.segments[-1].sequence:
        return False
    old, new = (segments[shared - segments[0].sequence].location.url for segments in (before.segments, after.segments))
    return urlsplit(old).path.rpartition("/")[2] != urlsplit(new).path.rpartition("/")[2]
