"""One session's loop from audio chunks to transcripts."""

import logging
from collections import deque
from collections.abc import Callable

from livesub.asr.transcriber import Transcriber
from livesub.bus import subjects
from livesub.bus.base import Bus, Entry
from livesub.bus.fenced_log import FencedLog
from livesub.errors import LivesubError
from livesub.messages.audio import BYTES_PER_MS, decode_pcm, get_chunk_end_ms
from livesub.models.vad import VoiceDetector
from livesub.runtime.model_errors import ModelErrorBudget, StepSkippedError
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.compiled_lists import compile_lists
from livesub.v1.messages_pb2 import AudioChunk, Gap, Progress, Session, Transcript

log = logging.getLogger(__name__)


class TranscriptionWorker:
    def __init__(
        self,
        bus: Bus,
        session: Session,
        transcriber: Transcriber,
        detector_factory: Callable[[], VoiceDetector],
        vad_executor: ThreadExecutor,
    ) -> None:
        self._bus, self._session, self.transcriber = bus, session, transcriber
        self._detector_factory, self._vad_executor = detector_factory, vad_executor
        self._transcript_log = FencedLog(bus, subjects.get_transcript_log(session.id))
        self._detect_voice = detector_factory()
        self.progress, self._errors = Progress(), ModelErrorBudget(subjects.ASR)
        self.audio_position = 0  # The audio log position after which the tail starts.
        self._tail_chunks: deque[tuple[int, int]] = deque()  # The end time and log position of each later chunk.
        # After a failover, until the tail is rebuilt: the previous worker's last transcript, and the audio it covers.
        self._resumed_transcript: Transcript | None = None
        self._replayed_pcm = bytearray()

    async def apply_session_update(self, session: Session) -> None:
        self.transcriber.terms = (await compile_lists(session)).glossary.spellings

    async def resume_transcription(self) -> bool:
        """Fence out the previous worker by repeating its last transcript. Return False if the log has ended."""

        async def build_duplicate(transcript: Transcript | None) -> Transcript | None:
            transcript = transcript or Transcript()
            transcript.ClearField("closed")
            transcript.ClearField("gaps")
            return None if transcript.last else transcript

        if (latest := await self._transcript_log.compare_and_append(build_duplicate)) is None:
            return False
        self.progress, self._resumed_transcript = Progress(seq=latest.seq, audio_ms=latest.audio_ms), latest
        self.audio_position = latest.checkpoint.input_after
        return True

    def receive_chunks(self, batch: list[Entry[AudioChunk]]) -> list[Entry[AudioChunk]]:
        """Return the chunks to process: not the empty ones, nor those that the previous worker processed."""
        pending = []
        for entry in batch:
            chunk, resumed = entry.message, self._resumed_transcript
            self._tail_chunks.append((get_chunk_end_ms(chunk), entry.position))
            if resumed and chunk.start_ms < resumed.audio_ms:
                self._replayed_pcm += chunk.pcm
            elif chunk.pcm or chunk.last or chunk.stalled:
                pending.append(entry)
        return pending

    async def process_chunks(self, entries: list[Entry[AudioChunk]]) -> None:
        """Transcribe consecutive chunks, and append one transcript."""
        chunks = [entry.message for entry in entries]
        transcript = Transcript(seq=self.progress.seq + 1, last=chunks[-1].last, origin_unix_s=chunks[-1].origin_unix_s)
        transcript.sent_unix_s, transcript.error = chunks[-1].sent_unix_s, chunks[-1].error
        if self._resumed_transcript:
            await self._rebuild_tail(self._resumed_transcript, transcript)
        if chunks[0].start_ms != self.transcriber.tail.end_ms:
            self._skip_audio(chunks[0].start_ms, transcript)
        await self._extend_tail(b"".join(chunk.pcm for chunk in chunks))
        await self._transcribe_tail(transcript, transcript.last or chunks[-1].stalled)
        tail = self.transcriber.tail
        tail_chunks = self._tail_chunks
        while tail_chunks and tail_chunks[0][0] <= tail.start_ms and tail_chunks[0][1] <= entries[-1].position:
            self.audio_position = tail_chunks.popleft()[1]
        transcript.checkpoint.CopyFrom(tail.create_checkpoint(self.audio_position))
        await self._transcript_log.append_message(transcript)
        self._bus.release_entries(subjects.get_audio_log(self._session.id), self.audio_position)
        self.progress = Progress(seq=transcript.seq, audio_ms=transcript.audio_ms, lang=transcript.lang)

    async def _transcribe_tail(self, transcript: Transcript, last: bool) -> None:
        """Speech on which the model fails becomes a gap."""
        try:
            await self._errors.run_step(lambda: self.transcriber.transcribe_tail(transcript, last))
        except StepSkippedError:
            tail = self.transcriber.tail
            start_ms, end_ms = tail.words[-1].end_ms if tail.words else tail.start_ms, tail.end_ms
            self._restart_tail(Gap(start_ms=start_ms, end_ms=end_ms, reason="error"), transcript)
            self.transcriber.describe_tail(transcript)
        else:
            if transcript.open or transcript.closed:
                self._errors.record_success()
        if transcript.last:
            self._errors.check_any_success()

    async def _extend_tail(self, pcm: bytes) -> None:
        activity = await self._vad_executor.run_job(lambda: self._detect_voice(decode_pcm(pcm)))
        self.transcriber.tail.append_audio(pcm, activity)

    async def _rebuild_tail(self, resumed: Transcript, transcript: Transcript) -> None:
        byte_count = (resumed.audio_ms - resumed.checkpoint.start_ms) * BYTES_PER_MS
        pcm = bytes(self._replayed_pcm[max(0, len(self._replayed_pcm) - byte_count) :])
        self._resumed_transcript, self._replayed_pcm = None, bytearray()
        self.transcriber.restore_state(resumed)
        if len(pcm) == byte_count:
            await self._extend_tail(pcm)
        else:  # The audio has expired, so the words are finalized unchanged.
            self.transcriber.restart_tail(resumed.audio_ms, transcript)

    def _skip_audio(self, resume_ms: int, transcript: Transcript) -> None:
        end_ms = self.transcriber.tail.end_ms
        if not self._session.live:
            raise LivesubError(f"the audio from {end_ms} ms is no longer retained")
        log.warning("session %s: %d ms of audio were skipped", self._session.id, resume_ms - end_ms)
        self._restart_tail(Gap(start_ms=end_ms, end_ms=resume_ms), transcript)

    def _restart_tail(self, gap: Gap, transcript: Transcript) -> None:
        self.transcriber.restart_tail(gap.end_ms, transcript)
        transcript.gaps.append(gap)
        self._detect_voice = self._detector_factory()
