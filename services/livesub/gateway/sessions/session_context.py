"""What a gateway keeps for one admitted session: its input, its outputs and its monitors."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.config.plans import Feed, Output, Plan
from livesub.config.settings import Settings
from livesub.errors import ConflictError, ForbiddenError, LivesubError, UnavailableError, UsageError
from livesub.gateway.feeds.input_source import InputSource, open_client_source
from livesub.gateway.sessions.failover import Ownership, OwnershipLostError
from livesub.gateway.sessions.output_supervisor import OutputSupervisor
from livesub.gateway.sessions.resumable_input import RECONNECT_TIMEOUT_S, ResumableInput, wait_for_sender
from livesub.gateway.sessions.running_session import CLOSE_TIMEOUT_S, InputProducer, RunningSession
from livesub.gateway.sessions.session_monitor import monitor_sender, monitor_workers
from livesub.gateway.sessions.session_task import SessionTask
from livesub.gateway.sessions.status import decode_plan, format_error
from livesub.runtime.health import Component, Problem
from livesub.runtime.tasks import cancel_and_wait, wait_for_first
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Document, Session, Verdict

log = logging.getLogger(__name__)

INPUT_TIMEOUT_S = 600  # For the first input of a session that has no feed.
RETRY_INTERVAL_S = 1
OUTPUT_GRACE_PERIOD_S = 600  # After the session's end, as viewers of a delayed playlist are still behind.

type _LanguageVerdict = tuple[str, Verdict]


class SessionContext:
    task: SessionTask  # `SessionManager` sets both on admission.
    outputs_task: asyncio.Task[None]

    def __init__(
        self,
        bus: Bus,
        session: Session,
        settings: Settings,
        plan_document: Document | None,
        declared_plan: Plan | None,
        ownership: Ownership | None,
    ) -> None:
        self._bus, self._session_id, self._settings = bus, session.id, settings
        self._unrestricted = [declared_plan.feed, *declared_plan.outputs.values()] if declared_plan else []
        self._has_feed = bool(plan_document and decode_plan(plan_document).feed)
        self._store_generation = bus.store_generation
        self.cleanup = contextlib.ExitStack()  # Closed when the session ends.
        self._verdict_queues: set[asyncio.Queue[_LanguageVerdict | None]] = set()
        self.producer: asyncio.Future[InputProducer] = asyncio.get_running_loop().create_future()
        self.resumable_input: ResumableInput | None = None  # Set if it is the producer.
        self.running = RunningSession(
            bus,
            session,
            on_verdict=lambda lang, verdict: self._publish_verdict((lang, verdict)),
            failover_timeout_s=settings.failover_s,
            ownership=ownership,
            plan_document=plan_document,
        )
        self._status = self.running.status
        self.outputs = OutputSupervisor(bus, session.id, self.get_restrictions, self._status, self._verify_ownership)

    def list_problems(self) -> Iterator[Problem]:
        record = self._status.record
        if record.trouble:
            yield Problem(Component.FEED, "a session's input is silent or lost")
        if subjects.ASR in record.worker_troubles:
            yield Problem(Component.RECOGNITION, "a session's recognition has stopped")
        if record.worker_troubles.keys() - {subjects.ASR}:
            yield Problem(Component.TRANSLATION, "a session's translation has stopped")
        if any(record.outputs.values()):
            yield Problem(Component.OUTPUT, "a session's output is failing")

    def get_restrictions(self, endpoint: Output | Feed) -> AccessRestrictions:
        if endpoint in self._unrestricted:
            return AccessRestrictions()
        return AccessRestrictions(self._settings.allow_hosts, self._settings.output_dir)

    async def send_input(self, running: RunningSession) -> None:
        """Wait until `producer` is set, then run it."""
        timeout_s = RECONNECT_TIMEOUT_S if running.input_log.chunk_count else INPUT_TIMEOUT_S
        producer = await wait_for_sender(self.producer, timeout_s)

        async def run_producer() -> None:
            await producer(running)
            async with running.send_lock:  # The monitor must not be cancelled while it appends.
                pass

        monitors = [monitor_sender(self._bus, running)] if running.session.live and not self._has_feed else []
        await wait_for_first(run_producer(), *monitors)

    async def open_feed(self, feed: Feed) -> InputSource:
        source = await open_client_source(
            feed.url,
            track=feed.track,
            channel=feed.channel,
            restrictions=self.get_restrictions(feed),
            report_error=self._report_feed_error,
            defer_connect=True,
        )
        self._status.record.feed = source.name
        self._status.changed.set()
        return source

    async def resume_feed(self, feed: Feed, realtime: bool) -> None:
        """After a failover, reopen `feed`, retrying for `failover_s`, and send the rest of it."""
        deadline = time.monotonic() + self._settings.failover_s
        while True:
            try:
                source = await self.open_feed(feed)
                break
            except UsageError as error:
                if isinstance(error, ForbiddenError) or time.monotonic() > deadline:
                    raise
                self._report_feed_error(str(error))
                await asyncio.sleep(RETRY_INTERVAL_S)
        with contextlib.closing(source):
            self._report_feed_error("")
            self.running.paced = self.running.session.live and not source.live
            is_replaced = self.running.paced and not realtime  # An edit has put a recording in a stream's place.
            self.running.skip_missed_audio() if source.live or is_replaced else self.running.rewind_input()
            await source.send_input(self.running)

    async def run_outputs(self) -> None:
        """Run the outputs and store the status until the grace period ends. A failure aborts the session."""
        try:
            await wait_for_first(
                self._wait_for_end(),
                self.outputs.follow_plan(self.running.is_resumed),
                self._status.store_changes(),
                self._restore_records(),
                monitor_workers(self.running),
            )
        except Exception as error:
            self.task.abort_session(format_error(error))
            raise
        finally:
            self._publish_verdict(None)

    async def stop_outputs(self) -> None:
        """Wait for the session to close, then cancel `run_outputs` without a grace period."""
        await asyncio.wait([self.task.outcome], timeout=CLOSE_TIMEOUT_S)
        await cancel_and_wait([self.outputs_task])

    async def follow_verdicts(self) -> AsyncGenerator[_LanguageVerdict]:
        """Yield new verdicts until the session ends. A slow reader loses the oldest."""
        self._verdict_queues.add(queue := asyncio.Queue[_LanguageVerdict | None](64))
        try:
            while verdict := await queue.get():
                yield verdict
        finally:
            self._verdict_queues.discard(queue)

    def _publish_verdict(self, verdict: _LanguageVerdict | None) -> None:
        for queue in self._verdict_queues:
            if queue.full():
                queue.get_nowait()
            queue.put_nowait(verdict)

    def _report_feed_error(self, message: str) -> None:
        if message != self._status.record.trouble:
            log.warning("session %s: %s", self._session_id, message or "the feed is up")
            self._status.record.trouble = message
            self._status.changed.set()

    async def _verify_ownership(self) -> None:
        await _retry_while_unavailable(self.running.verify_ownership)

    async def _wait_for_end(self) -> None:
        """Wait for the session's end, then for the grace period."""
        try:
            await self.task.wait_until_ended()
        except Exception as error:
            log.warning("session %s: %s", self._session_id, format_error(error))
            if isinstance(error, OwnershipLostError):
                return
        self._publish_verdict(None)
        for _ in range(OUTPUT_GRACE_PERIOD_S if self.outputs.has_outputs else 1):
            await asyncio.sleep(1)
            if await self._is_deleted():
                return

    async def _is_deleted(self) -> bool:
        """Detect a deletion through any gateway, even if the id has been reused."""
        with contextlib.suppress(LivesubError):
            entry = await self._bus.get_last_entry(subjects.get_session_log(self._session_id))
            return not entry or entry.message.created_unix_s != self.running.session.created_unix_s
        return False

    async def _restore_records(self) -> None:
        """Store the running session's records again whenever the bus has lost them."""
        while True:
            await asyncio.sleep(RETRY_INTERVAL_S / 2)
            if (generation := self._bus.store_generation) != self._store_generation and not self.task.has_ended:
                with contextlib.suppress(UnavailableError):
                    await self.running.verify_ownership()
                    await self._status.store_record()
                    with contextlib.suppress(ConflictError):
                        if document := self.outputs.plan_document:
                            await self._bus.append_message(subjects.get_plan_log(self._session_id), document, after=0)
                    with contextlib.suppress(ConflictError):
                        session_log = subjects.get_session_log(self._session_id)
                        await self._bus.append_message(session_log, self.running.session, after=0)
                    self._store_generation = generation


async def _retry_while_unavailable(operation: Callable[[], Awaitable[None]]) -> None:
    """Retry `operation` while it raises `UnavailableError`. Session failure cancels the retries."""
    while True:
        with contextlib.suppress(UnavailableError):
            return await operation()
        await asyncio.sleep(RETRY_INTERVAL_S)
