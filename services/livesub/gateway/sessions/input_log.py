"""Appends a session's input to the bus: to the audio log or, for timed words, to the transcript log."""

import functools
import time
from typing import Any

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.errors import ConflictError
from livesub.gateway.sessions.failover import OwnershipCheck
from livesub.messages.audio import get_chunk_end_ms
from livesub.v1.messages_pb2 import AudioChunk, Session, Transcript

type InputChunk = AudioChunk | Transcript


def get_end_ms(chunk: InputChunk) -> int:
    return get_chunk_end_ms(chunk) if isinstance(chunk, AudioChunk) else chunk.audio_ms


class InputLog:
    def __init__(self, bus: Bus, session: Session, verify_ownership: OwnershipCheck) -> None:
        self._bus, self._session, self._verify_ownership = bus, session, verify_ownership
        self.chunk_count = self.end_ms = self.words_position = 0
        self.origin_unix_s = self.sent_unix_s = 0.0
        self.ended = False

    @functools.cached_property
    def _writer(self) -> FencedLog[Any]:
        """Created on first use, as `timed_words` is known only once the feed is open."""
        get_log = subjects.get_transcript_log if self._session.timed_words else subjects.get_audio_log
        return FencedLog[Any](self._bus, get_log(self._session.id))

    def contains_chunk(self, chunk: InputChunk) -> bool:
        return chunk.start_ms < self.end_ms if isinstance(chunk, AudioChunk) else chunk.seq <= self.chunk_count

    def align_last_chunk(self, chunk: InputChunk) -> InputChunk:
        """Move `chunk` to the log's end, if a rewound input ended within the part that is already stored."""
        if not self.contains_chunk(chunk):
            return chunk
        if isinstance(chunk, AudioChunk):
            return AudioChunk(start_ms=self.end_ms, last=True, error=chunk.error)
        return Transcript(seq=self.chunk_count + 1, audio_ms=self.end_ms, last=True, error=chunk.error)

    async def append_chunk(self, chunk: InputChunk) -> None:
        chunk.origin_unix_s, chunk.sent_unix_s = self.origin_unix_s, time.time()
        try:
            await self._writer.append_message(chunk)
        except ConflictError:  # A new owner has written, or every entry has expired.
            await self._verify_ownership()
            self._writer.position = 0
            await self._writer.append_message(chunk)
        self._record_chunk(chunk, self.chunk_count + 1)

    async def resume_log(self) -> InputChunk | None:
        """Load the state from the latest chunk. Fence the previous owner by appending a copy without new input.

        Return that copy, or None if the input has ended.
        """

        async def build_fence(latest: InputChunk | None) -> InputChunk | None:
            latest = latest or await self._reconstruct_expired_chunk()
            if isinstance(latest, AudioChunk):
                self._record_chunk(latest, get_end_ms(latest) // self._session.chunk_ms)
                latest.start_ms, latest.pcm = self.end_ms, b""
            else:
                self._record_chunk(latest, latest.seq)
                latest.ClearField("closed")
            return None if self.ended else latest

        return await self._writer.compare_and_append(build_fence)

    async def _reconstruct_expired_chunk(self) -> InputChunk:
        """Derive the end of an empty audio log from the transcript log, which has a longer retention."""
        if self._session.timed_words:
            return Transcript()
        latest = await self._bus.get_last_message(subjects.get_transcript_log(self._session.id))
        return AudioChunk(
            start_ms=latest.audio_ms,
            last=latest.last,
            origin_unix_s=latest.origin_unix_s,
            sent_unix_s=latest.sent_unix_s,
        )

    def _record_chunk(self, chunk: InputChunk, chunk_count: int) -> None:
        self.chunk_count, self.end_ms, self.ended = chunk_count, get_end_ms(chunk), chunk.last
        self.origin_unix_s, self.sent_unix_s = chunk.origin_unix_s, chunk.sent_unix_s
        if isinstance(chunk, Transcript):
            self.words_position = chunk.checkpoint.input_after
