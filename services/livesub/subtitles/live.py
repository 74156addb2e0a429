"""Real-time playback of a layout."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator

from livesub.config.plans import LayoutOptions
from livesub.runtime.tasks import cancel_and_wait
from livesub.subtitles.layout import Layout
from livesub.v1.messages_pb2 import Commit

MAX_JITTER_MS = 2000  # A commit later than this means that session time stalled, so the offset is reset.
_ORIGIN_MS = 10**9  # Keeps the times of speech before the first commit positive.


class _PlaybackClock:
    """Maps session time to real time, by the smallest offset of any commit since the last stall."""

    def __init__(self) -> None:
        self._offset_ms = math.inf

    @property
    def now_ms(self) -> int:
        return _ORIGIN_MS + int(asyncio.get_running_loop().time() * 1000)

    def retime_commit(self, commit: Commit) -> Commit:
        retimed = Commit()
        retimed.CopyFrom(commit)
        retimed.audio_ms = self.now_ms
        if commit.text:
            offset_ms = retimed.audio_ms - commit.audio_ms
            if not self._offset_ms <= offset_ms <= self._offset_ms + MAX_JITTER_MS:
                self._offset_ms = offset_ms
            # Clamp to `audio_ms`: timed text may give speech a later time than its commit.
            retimed.start_ms, retimed.end_ms = (
                max(0, min(ms, commit.audio_ms) + int(self._offset_ms)) for ms in (commit.start_ms, commit.end_ms)
            )
        return retimed


async def stream_screens(
    commits: AsyncIterator[Commit], lang: str, options: LayoutOptions, delay_ms: int = 0
) -> AsyncGenerator[tuple[str, ...]]:
    """Yield the lines on screen at each change. End with an empty screen once the last commit has played."""
    layout, clock = Layout(lang, options, delay_ms), _PlaybackClock()
    displayed_lines: tuple[str, ...] = ()

    async def read_commit() -> Commit | None:
        return await anext(commits, None)

    read_task: asyncio.Task[Commit | None] | None = asyncio.create_task(read_commit())
    try:
        while True:
            if read_task and read_task.done():
                if (commit := read_task.result()) is not None:
                    layout.add_commit(clock.retime_commit(commit))
                read_task = None if commit is None or commit.last else asyncio.create_task(read_commit())
            until_ms = clock.now_ms - delay_ms + 1
            screens = [cue.lines for cue in layout.pop_cues(until_ms)]
            cue = layout.next_cue
            if not cue or cue.start_ms > until_ms:
                screens.append(())
            for lines in screens:
                if lines != displayed_lines:
                    yield (displayed_lines := lines)
            timeout_s = None
            if cue:
                change_ms = cue.end_ms if cue.lines == displayed_lines else cue.start_ms
                timeout_s = max(0, change_ms + delay_ms - clock.now_ms) / 1000
            if read_task:
                await asyncio.wait([read_task], timeout=timeout_s)
            elif timeout_s is None:
                return
            else:
                await asyncio.sleep(timeout_s)
    finally:
        await cancel_and_wait([read_task] if read_task else [])
