"""One session's data path: appends its input to the bus, waits for its workers, and ends its logs."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Self

from livesub.bus import commits, subjects
from livesub.bus.base import Bus
from livesub.bus.lifecycle import Event, State
from livesub.bus.session_languages import list_logged_langs
from livesub.errors import ConflictError, LivesubError, StateError, UsageError
from livesub.gateway.sessions.chunking import AudioChunker, WordChunker
from livesub.gateway.sessions.failover import Ownership, OwnershipLostError
from livesub.gateway.sessions.input_log import InputChunk, InputLog, get_end_ms
from livesub.gateway.sessions.status import format_error
from livesub.gateway.sessions.status_writer import StatusWriter
from livesub.gateway.sessions.worker_supervisor import VerdictCallback, WorkerSupervisor
from livesub.messages.pts import PTS_MODULUS
from livesub.runtime import tracing
from livesub.runtime.tasks import TaskSet, wait_for_first
from livesub.text.languages import AUTO
from livesub.v1.messages_pb2 import Anchor, Commit, Document, Session, Transcript, Word

CLOSE_TIMEOUT_S, CANCELLED_CLOSE_TIMEOUT_S = 30, 3

type InputProducer = Callable[[RunningSession], Awaitable[object]]  # Sends audio or words; returns at their end.


class RunningSession:
    """Enter it, await `run_session`, and read `follow_commits` concurrently.

    With `ownership`, cancellation does not end the session, as another gateway can resume it.
    """

    def __init__(
        self,
        bus: Bus,
        session: Session,
        *,
        paced: bool = False,
        on_verdict: VerdictCallback | None = None,
        failover_timeout_s: float = 0,
        ownership: Ownership | None = None,
        plan_document: Document | None = None,
    ) -> None:
        self._bus, self.paced, self._ownership, self._plan_document = bus, paced, ownership, plan_document
        self.status = StatusWriter(bus, session, ownership)
        self.is_resumed = bool(ownership and ownership.previous_owner_position)
        self._tasks = TaskSet()  # The failure of any fails the session.
        self._ownership_lost = asyncio.Event()
        self.workers = WorkerSupervisor(
            bus, session, self.status, self._tasks, on_verdict, failover_timeout_s, self.verify_ownership
        )
        self.input_log = InputLog(bus, session, self.verify_ownership)
        self.send_lock = asyncio.Lock()  # Its holder can cancel the producer without losing a chunk.
        self.received_at = math.inf  # When audio was last received.
        self.rewind_input()

    @property
    def session(self) -> Session:
        return self.workers.session

    @property
    def received_bytes(self) -> int:
        return self._audio_chunker.received_bytes

    async def __aenter__(self) -> Self:
        """Start the workers. For a new session, also wait until every model is loaded."""
        try:
            await (self._resume_session() if self.is_resumed else self._create_session())
        except BaseException:
            await self._tasks.cancel_tasks()
            raise
        if not self.status.record.state.is_terminal:
            self._tasks.start_task(self.workers.follow_session_updates())
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        cancelled = isinstance(error, asyncio.CancelledError)
        await self._tasks.cancel_tasks()
        with contextlib.suppress(LivesubError, TimeoutError):
            async with asyncio.timeout(CANCELLED_CLOSE_TIMEOUT_S if cancelled else CLOSE_TIMEOUT_S):
                if self._ownership and (cancelled or not await self._ownership.is_owner()):
                    return
                reason = format_error(error) if isinstance(error, Exception) else "the session was stopped"
                self.status.record.audio_ms = max(self.status.record.audio_ms, self.input_log.end_ms)
                await self.status.store_event(Event.CLOSED, reason if error else "")
                for lang in list_logged_langs(self.session):
                    is_removed = lang in self.session.removed_langs
                    await self.workers.end_commit_log(lang, "" if is_removed else self.status.record.error)
                await self._bus.delete_log(subjects.get_audio_log(self.session.id))
                await self._bus.delete_log(subjects.get_words_log(self.session.id))
                await self._bus.delete_log(subjects.get_transcript_log(self.session.id))
                if self._ownership:
                    await self._ownership.release_ownership()

    async def run_session(self, producer: InputProducer) -> None:
        """Run `producer`, then wait for the last commits. If it fails, what it sent is still translated."""
        if self.status.record.state.is_terminal:  # The previous owner died while closing it.
            return
        await wait_for_first(
            self._raise_on_ownership_loss(), self._tasks.wait_for_failure(), self._process_input(producer)
        )

    async def send_audio(self, pcm: bytes) -> None:
        if self.session.timed_words:
            raise UsageError("this session accepts timed words, not audio")
        self.received_at = time.monotonic()
        await self._send_chunks(self._audio_chunker.push_audio(pcm))

    async def send_stall(self) -> None:
        """Send the incomplete chunk, and end the sentence. The clock does not advance, so a sender can resume."""
        await self._send_chunks(self._audio_chunker.flush_audio())

    async def send_words(self, words: Iterable[Word], heard_ms: int = 0, ends_sentence: bool = False) -> None:
        """Send timed words. The parameters are the fields of `TimedWords`."""
        if not self.session.timed_words:
            raise UsageError("this session accepts audio: set timed_words to send words")
        await self._send_chunks(self._word_chunker.push_words(words))
        await self._send_chunks(self._word_chunker.flush_words(heard_ms, ends_sentence))

    async def send_words_from_bus(self) -> None:
        """Send the session's words log. Each transcript records its entry's position, where a new owner resumes."""
        words_log = subjects.get_words_log(self.session.id)
        async with contextlib.aclosing(self._bus.read_log(words_log, self.input_log.words_position)) as batches:
            async for batch in batches:
                for entry in batch:
                    transcript = self._word_chunker.build_transcript(entry.message)
                    transcript.checkpoint.input_after = entry.position
                    await self._send_chunks([transcript])
                    if entry.message.last:
                        return

    async def record_timestamp(self, pts: int) -> None:
        """Record that the next audio sent has the 90 kHz presentation timestamp `pts` in the feed."""
        if (audio_ms := self._audio_chunker.received_ms) >= self.input_log.end_ms:
            await self.verify_ownership()
            anchor = Anchor(audio_ms=audio_ms, pts=pts % PTS_MODULUS)
            await self._bus.append_message(subjects.get_clock_log(self.session.id), anchor)

    def rewind_input(self) -> None:
        """Expect the input from its start. After a failover, chunks that are already stored are skipped."""
        self._audio_chunker = AudioChunker(self.session.chunk_ms)
        self._word_chunker = WordChunker(self.session.chunk_ms, self.session.source_lang)

    def skip_missed_audio(self) -> None:
        """After a failover, advance a live feed's clock by the downtime, which is reported as a gap."""
        if self.input_log.sent_unix_s:
            missed_ms = max(0, round((time.time() - self.input_log.sent_unix_s) * 1000))
            self._audio_chunker = AudioChunker(self.session.chunk_ms, self.input_log.end_ms + missed_ms)

    async def wait_until_translated(self) -> dict[str, int]:
        """Wait until every stored chunk is translated. Return each language's latest seq. Not for a live session."""
        await self.workers.wait_until(lambda: self.workers.has_processed(self.input_log.chunk_count))
        return self.workers.commit_seqs

    def follow_commits(self) -> AsyncGenerator[Commit]:
        return commits.follow_languages(self._bus, self.session.id, self.session.target_langs)

    async def verify_ownership(self) -> None:
        """Return if this gateway still owns the session. Otherwise fail the session and block until cancelled."""
        if self._ownership and not await self._ownership.is_owner():
            self._ownership_lost.set()
            await asyncio.Event().wait()

    async def _raise_on_ownership_loss(self) -> None:
        watches = [self._ownership.wait_for_new_owner()] if self._ownership else []
        await wait_for_first(self._ownership_lost.wait(), *watches)
        raise OwnershipLostError

    async def _create_session(self) -> None:
        session, session_log = self.session, subjects.get_session_log(self.session.id)
        duplicate_error = StateError(f"session {session.id} already exists")
        if session.timed_words and (session.source_lang == AUTO or len(session.allowed_langs) > 1):
            raise UsageError("language detection needs speech: set the text's one language with --from")
        if await self._bus.get_last_entry(session_log):
            raise duplicate_error
        if self._bus.store_generation and not await self._bus.get_last_entry(subjects.get_owner_log(session.id)):
            await self._bus.delete_session(session.id)  # A former worker may have restored part of an ended one.
        try:
            if self._ownership:
                await self._ownership.acquire_ownership()
            elif await self._bus.get_last_entry(subjects.get_owner_log(session.id)):
                raise duplicate_error
        except ConflictError:
            raise duplicate_error from None
        try:
            await self.status.create_record()
            if self._plan_document:
                await self._bus.append_message(subjects.get_plan_log(session.id), self._plan_document)
            await self.workers.start_workers(resume=False)
            await self.status.store_event(Event.OPENED)
            await self._bus.append_message(session_log, session, after=0)  # Last, as it makes the session visible.
        except ConflictError:
            raise duplicate_error from None
        except BaseException:
            await self._tasks.cancel_tasks()
            with contextlib.suppress(LivesubError, TimeoutError):  # The search for orphaned sessions deletes it later.
                async with asyncio.timeout(CANCELLED_CLOSE_TIMEOUT_S):
                    if not await self._bus.get_last_entry(session_log):
                        await self._bus.delete_session(session.id)
            raise

    async def _resume_session(self) -> None:
        assert self._ownership
        await self._ownership.acquire_ownership()
        await self.status.resume_record()
        if self.status.record.state.is_terminal:
            return
        if isinstance(latest_chunk := await self.input_log.resume_log(), Transcript):
            self._word_chunker.restore_state(latest_chunk)
        self._audio_chunker = AudioChunker(self.session.chunk_ms, self.input_log.end_ms)
        self.workers.input_ended = self.input_log.ended
        await self.workers.start_workers(resume=True)

    async def _process_input(self, producer: InputProducer) -> None:
        try:
            if not self.input_log.ended and self.status.record.state != State.ENDING and not self.session.ending:
                await wait_for_first(self._wait_for_end_request(), producer(self))
        except LivesubError as error:
            await self._finish_input(str(error))
            raise
        await self._finish_input("")
        self.workers.raise_first_failure()

    async def _wait_for_end_request(self) -> None:
        await self.workers.wait_until(lambda: self.session.ending)
        async with self.send_lock:
            self.workers.input_ended = True

    async def _finish_input(self, error_message: str) -> None:
        """Send the last chunk, and wait until every worker has finished."""
        self.workers.input_ended = True
        await self.status.store_event(Event.INPUT_ENDED, error_message)
        if not self.input_log.ended:
            last_chunk = (self._word_chunker if self.session.timed_words else self._audio_chunker).finish_input()
            last_chunk.error = self.status.record.error
            await self._send_chunk(self.input_log.align_last_chunk(last_chunk))
        await self.workers.wait_until(lambda: not self.workers.chunk_counts)

    async def _send_chunks(self, chunks: Iterable[InputChunk]) -> None:
        self.input_log.origin_unix_s = self.input_log.origin_unix_s or time.time()
        async with self.send_lock:
            if self.workers.input_ended:  # Input that follows an end request is dropped.
                return
            for chunk in chunks:
                if not self.input_log.contains_chunk(chunk):
                    await self._send_chunk(chunk)
                if self.session.ending:
                    return

    async def _send_chunk(self, chunk: InputChunk) -> None:
        end_ms = get_end_ms(chunk)
        if self.paced:
            await asyncio.sleep(self.input_log.origin_unix_s + end_ms / 1000 - time.time())
        await self.workers.wait_until(
            lambda: self.session.live or self.workers.has_capacity(self.input_log.chunk_count)
        )
        with tracing.start_span("gateway", {}, session=self.session.id, audio_ms=end_ms):
            await self.input_log.append_chunk(chunk)
