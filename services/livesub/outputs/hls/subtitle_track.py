"""Converts one language's commits to WebVTT segments."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from livesub.errors import LivesubError
from livesub.messages.pts import PTS_MODULUS
from livesub.outputs.hls.timeline import TimelineInterval
from livesub.subtitles.formats import format_timestamp, render_webvtt_cue
from livesub.subtitles.layout import Cue, Layout
from livesub.v1.messages_pb2 import Commit

EMPTY_SEGMENT = b"WEBVTT\n\n"


class SubtitleTrack:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.ended = False
        self.error = ""
        self.received_ms = 0

    async def read_commits(self, commits: AsyncGenerator[Commit], first_new_seq: int, min_start_ms: int) -> None:
        """Skip a commit before `first_new_seq` if its speech starts before `min_start_ms`."""
        try:
            async with aclosing(commits):
                async for commit in commits:
                    if commit.seq >= first_new_seq or commit.start_ms >= min_start_ms:
                        self.layout.add_commit(commit)
                    self.error, self.received_ms = commit.error, max(self.received_ms, commit.audio_ms)
        except LivesubError as error:
            self.error = str(error)
        self.ended = True

    def pop_segment_cues(self, intervals: Sequence[TimelineInterval]) -> list[Cue]:
        """Return a segment's cues, with times relative to its start."""
        cues = []
        for interval in intervals:
            for cue in self.layout.pop_cues(interval.end_ms):
                start_ms, offset_ms = max(cue.start_ms, interval.start_ms), interval.segment_start_ms
                if start_ms < cue.end_ms:
                    cues.append(Cue(start_ms - offset_ms, cue.end_ms - offset_ms, cue.lines))
        return cues


def render_webvtt_segment(cues: Sequence[Cue], sequence: int, pts: int, local_ms: int) -> bytes:
    """The segment starts at `pts` in the player's time, and at `local_ms` in cue time."""
    text = f"WEBVTT\nX-TIMESTAMP-MAP=LOCAL:{format_timestamp(local_ms)},MPEGTS:{pts % PTS_MODULUS}\n\n"
    for index, cue in enumerate(cues):
        shifted = replace(cue, start_ms=cue.start_ms + local_ms, end_ms=cue.end_ms + local_ms)
        text += render_webvtt_cue(shifted, f"{sequence}-{index}")
    return text.encode()
