"""Aligns a session's audio with the media's timestamps. No I/O."""

from collections.abc import Iterator

from livesub.gateway.feeds.pcm import PcmChunk
from livesub.messages.audio import SAMPLE_RATE
from livesub.messages.pts import PTS_MODULUS, PTS_PERIOD_S, PTS_RATE, subtract_timestamps

JITTER_TOLERANCE_S = 0.03
# A timestamp jump beyond one of these limits is a discontinuity.
MAX_OVERLAP_S = 0.25
MAX_OVERLAP_DURATION_S = 0.5  # How long a smaller backward jump may persist.
MAX_GAP_S = 600.0
MAX_LIVE_GAP_S = 30.0


class TimestampSynchronizer:
    """Fills gaps with silence, emits a new anchor at each discontinuity, and never drops audio."""

    def __init__(self, live: bool, start_s: float | None = None) -> None:
        self._max_gap_s = MAX_LIVE_GAP_S if live else MAX_GAP_S
        self._start_s = None if live else start_s  # A recording's video may start before its audio.
        self._next_s: float | None = None
        self._overlap_duration_s = 0.0

    def align_chunk(self, chunk: PcmChunk) -> Iterator[bytes | int]:
        """Yield PCM of at most one second. An integer is an anchor: the PTS of the PCM that follows it."""
        if self._next_s is None:
            yield self._set_anchor((chunk.timestamp_s or 0.0) if self._start_s is None else self._start_s)
        assert self._next_s is not None
        if chunk.timestamp_s is not None:
            gap_s = subtract_timestamps(chunk.timestamp_s, self._next_s, PTS_PERIOD_S)
            overlaps = gap_s < -JITTER_TOLERANCE_S
            self._overlap_duration_s = self._overlap_duration_s + chunk.duration_s if overlaps else 0.0
            if not -MAX_OVERLAP_S <= gap_s <= self._max_gap_s or self._overlap_duration_s > MAX_OVERLAP_DURATION_S:
                yield self._set_anchor(chunk.timestamp_s)
            elif gap_s > JITTER_TOLERANCE_S:
                yield from self.insert_silence(gap_s)
        self._next_s += chunk.duration_s
        yield chunk.pcm

    def insert_silence(self, duration_s: float) -> Iterator[bytes]:
        """Advance the expected timestamp by `duration_s`, and return that much silence."""
        assert self._next_s is not None
        self._next_s += round(duration_s * SAMPLE_RATE) / SAMPLE_RATE
        return generate_silence(duration_s)

    def _set_anchor(self, timestamp_s: float) -> int:
        self._next_s, self._overlap_duration_s = timestamp_s, 0.0
        return round(timestamp_s * PTS_RATE) % PTS_MODULUS


def generate_silence(duration_s: float) -> Iterator[bytes]:
    for remaining_samples in range(round(duration_s * SAMPLE_RATE), 0, -SAMPLE_RATE):
        yield bytes(2 * min(remaining_samples, SAMPLE_RATE))
