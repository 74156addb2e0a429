"""The asr service: reads a session's audio log, and writes its transcript log."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from livesub.asr.recogniser import Recogniser
from livesub.asr.transcriber import Transcriber
from livesub.asr.transcription_worker import TranscriptionWorker
from livesub.bus import subjects
from livesub.bus.base import Bus, Entry
from livesub.bus.session_languages import list_allowed_langs
from livesub.bus.session_store import apply_session_updates
from livesub.messages.audio import get_chunk_end_ms
from livesub.models.vad import VoiceDetector
from livesub.models.watchdog import ModelWatchdog
from livesub.runtime import metrics, tracing
from livesub.runtime.admission import AdmissionController, UtilizationMeter
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.languages import AUTO
from livesub.v1.messages_pb2 import Assignment, AudioChunk, Progress

MAX_STEP_MS = 5_000
MAX_BACKLOG_MS = 20_000  # Live audio that has waited longer is skipped.


async def register_service(
    bus: Bus, recognisers: ModelWatchdog[Recogniser], detector_factory: Callable[[], VoiceDetector]
) -> None:
    vad_executor, admission = ThreadExecutor("vad"), AdmissionController(subjects.ASR)

    async def run_assignment(assignment: Assignment) -> AsyncGenerator[Progress]:
        session, utilization = assignment.session, UtilizationMeter()
        recogniser = await recognisers.get_model(",".join(list_allowed_langs(session)), *session.target_langs)
        transcriber = Transcriber(bus, session, recogniser, recognisers)
        worker = TranscriptionWorker(bus, session, transcriber, detector_factory, vad_executor)
        if not assignment.resumes:
            admission.check_capacity(recogniser.name)
        elif await worker.resume_transcription():
            metrics.FAILOVERS.labels(subjects.ASR).inc()
        else:
            return
        for lang in list_allowed_langs(session):
            if lang != AUTO:
                await transcriber.prepare_language(lang)
        yield worker.progress
        batches = bus.read_log(subjects.get_audio_log(session.id), worker.audio_position)
        with admission.track_session(utilization, session.live):
            async with apply_session_updates(bus, session, worker.apply_session_update), aclosing(batches):
                async for batch in batches:
                    metrics.QUEUE_DEPTH.labels(subjects.ASR).observe(len(pending := worker.receive_chunks(batch)))
                    for step in _merge_chunks(pending) if session.live and pending else [[entry] for entry in pending]:
                        latest = step[-1].message
                        step_ms = get_chunk_end_ms(latest) - step[0].message.start_ms
                        with (
                            tracing.start_span("asr", step[-1].headers, session=session.id),
                            metrics.measure_step(subjects.ASR, step_ms, latest.sent_unix_s),
                            utilization.measure_busy_time(),
                        ):
                            await worker.process_chunks(step)
                        yield worker.progress
                        if latest.last:
                            return

    await bus.register_handler(subjects.ASR, Assignment, run_assignment)


def _merge_chunks(pending: list[Entry[AudioChunk]]) -> list[list[Entry[AudioChunk]]]:
    """Group a live backlog into as few steps of contiguous audio as `MAX_STEP_MS` allows."""
    end_ms = get_chunk_end_ms(pending[-1].message)
    pending = [entry for entry in pending if end_ms - get_chunk_end_ms(entry.message) <= MAX_BACKLOG_MS]
    steps: list[list[Entry[AudioChunk]]] = []
    for entry in pending:
        is_contiguous = steps and get_chunk_end_ms(steps[-1][-1].message) == entry.message.start_ms
        if is_contiguous and get_chunk_end_ms(entry.message) - steps[-1][0].message.start_ms <= MAX_STEP_MS:
            steps[-1].append(entry)
        else:
            steps.append([entry])
    return steps
