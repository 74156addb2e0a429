"""Detects why a running session gives no text, and records that in its status."""

import asyncio
import logging
import time

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.gateway.sessions.running_session import RunningSession
from livesub.runtime.health import StallThreshold

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.25
SENDER_TIMEOUT_S = 3.0
SILENT_SENDER = "no audio is coming from the sender"


class _ProgressTracker:
    def __init__(self) -> None:
        self._threshold, self._count, self._waiting_since = StallThreshold(), 0, time.monotonic()

    def is_stalled(self, processed_count: int, has_input: bool) -> bool:
        now = time.monotonic()
        if processed_count != self._count:
            self._threshold.record_duration(now - self._waiting_since)
        if processed_count != self._count or not has_input:
            self._count, self._waiting_since = processed_count, now
        return now - self._waiting_since > self._threshold.seconds


async def monitor_workers(running: RunningSession) -> None:
    """Run until cancelled."""
    trackers: dict[str, _ProgressTracker] = {}
    while True:
        await asyncio.sleep(POLL_INTERVAL_S)
        workers, input_log, record, troubles = running.workers, running.input_log, running.status.record, {}
        transcript_count = input_log.chunk_count if running.session.timed_words else workers.asr_progress.seq
        for worker in (subjects.ASR, *running.session.target_langs):
            if failure := workers.failures.get(worker):
                troubles[worker] = f"{worker} has failed: {failure}"
            if (count := workers.chunk_counts.get(worker)) is None:
                continue
            is_asr = worker == subjects.ASR
            has_input = workers.asr_progress.audio_ms < input_log.end_ms if is_asr else count < transcript_count
            if worker not in trackers:
                trackers[worker] = _ProgressTracker()
            if trackers[worker].is_stalled(count, has_input):
                troubles[worker] = f"{'recognition' if is_asr else f'translation into {worker}'} makes no progress"
        if (troubles := troubles | workers.errors) != record.worker_troubles and not record.state.is_terminal:
            record.worker_troubles = troubles
            running.status.changed.set()


async def monitor_sender(bus: Bus, running: RunningSession) -> None:
    """When a live sender's audio stops, end the sentence. Run until cancelled."""
    blocked_at = 0.0  # When this gateway was last unable to receive audio.
    while True:
        await asyncio.sleep(POLL_INTERVAL_S)
        record, now = running.status.record, time.monotonic()
        if bus.outage or running.send_lock.locked():
            blocked_at = now
        is_silent = now - max(running.received_at, blocked_at) > SENDER_TIMEOUT_S and not running.workers.input_ended
        if is_silent != (record.trouble == SILENT_SENDER):
            record.trouble = SILENT_SENDER * is_silent
            log.warning("session %s: %s", running.session.id, record.trouble or "the sender's audio has resumed")
            running.status.changed.set()
            if is_silent:
                await running.send_stall()
