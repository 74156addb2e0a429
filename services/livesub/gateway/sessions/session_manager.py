"""Admits and runs the sessions of one gateway. Every network interface opens its sessions here."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import BinaryIO

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.session_store import load_session, update_session
from livesub.config.plans import Plan
from livesub.config.settings import Settings
from livesub.errors import ConflictError, LivesubError, OverloadedError, StateError, UsageError
from livesub.gateway.feeds.input_source import open_client_source
from livesub.gateway.sessions.declared_sessions import DeclaredSessions
from livesub.gateway.sessions.failover import Ownership, resume_orphaned_sessions
from livesub.gateway.sessions.output_supervisor import validate_output
from livesub.gateway.sessions.resumable_input import ResumableInput
from livesub.gateway.sessions.retention import expire_sessions
from livesub.gateway.sessions.running_session import InputProducer, RunningSession
from livesub.gateway.sessions.session_context import SessionContext
from livesub.gateway.sessions.session_controller import SessionController
from livesub.gateway.sessions.session_factory import (
    build_plan_document,
    build_session,
    build_session_from_plan,
)
from livesub.gateway.sessions.session_task import SessionHandle, SessionTask
from livesub.gateway.sessions.status import decode_plan
from livesub.runtime import metrics
from livesub.runtime.health import Problem
from livesub.runtime.tasks import TaskSet, wait_for_first
from livesub.v1.messages_pb2 import Document, Session

log = logging.getLogger(__name__)


class SessionManager:
    def __init__(self, bus: Bus, settings: Settings, tasks: TaskSet) -> None:
        self.bus, self.settings, self.tasks = bus, settings, tasks
        self.controller = SessionController(bus, settings)
        self._running_ids: set[str] = set()  # Includes sessions whose models are still loading.
        self._contexts: dict[str, SessionContext] = {}  # Includes ended sessions whose outputs still run.

    async def start_sessions(self) -> None:
        """Apply the declared sessions, and start resuming those of stopped gateways and expiring ended ones."""
        await DeclaredSessions(self.bus, self.settings, self._start_planned_session, self._resume_session).apply_all()
        if self.bus.is_durable:
            self.tasks.start_task(resume_orphaned_sessions(self.bus, self._can_resume, self._resume_session))
        self.tasks.start_task(expire_sessions(self.bus, self.settings))

    def list_problems(self) -> list[Problem]:
        contexts = (context for context in self._contexts.values() if not context.task.has_ended)
        return [problem for context in contexts for problem in context.list_problems()]

    async def open_session(self, requested: Session, producer: InputProducer) -> SessionTask:
        """Start a session whose input comes from `producer`. Return once its models are loaded."""
        context = self._create_context(await asyncio.to_thread(build_session, self.settings, requested))
        context.producer.set_result(producer)
        await self._admit_session(context)
        return context.task

    @contextlib.asynccontextmanager
    async def open_handle(self, requested: Session) -> AsyncIterator[SessionHandle]:
        """Start a session that the caller drives chunk by chunk. Leaving the block ends its input."""
        input_ended = asyncio.Event()
        try:
            task = await self.open_session(requested, lambda _: input_ended.wait())
            async with contextlib.aclosing(SessionHandle(self.bus, task, input_ended)) as handle:
                yield handle
        finally:
            input_ended.set()

    async def create_session(self, plan: Plan) -> str:
        """Start a session and return its id."""
        session = await asyncio.to_thread(build_session_from_plan, self.settings, plan)
        await self._start_planned_session(plan, session, build_plan_document(plan))
        return session.id

    async def attach_input(self, session_id: str, producer: InputProducer, resume: bool = False) -> None:
        """Make `producer` the input of a session that has no feed, and wait until the session ends.

        With `resume`, it replaces any earlier producer that was attached with `resume`, on any gateway.
        """
        if resume:
            await self._migrate_session(session_id)
        if not (resume and self._is_open(session_id) and (context := self._contexts[session_id]).resumable_input):
            context = await self._get_context_without_input(session_id)
            context.resumable_input = ResumableInput() if resume else None
            context.producer.set_result(context.resumable_input.send_input if context.resumable_input else producer)
        if not context.resumable_input:
            await context.task.wait_until_ended()
        elif await wait_for_first(context.task.wait_until_ended(), context.resumable_input.add_sender(producer).wait()):
            raise StateError(f"session {session_id} has another sender")

    async def attach_file(self, session_id: str, file: BinaryIO, realtime: bool) -> None:
        """Make `file` the input of a session that has no feed. It is closed on failure, or when the session ends."""
        with contextlib.ExitStack() as cleanup:
            source = await open_client_source(cleanup.enter_context(file))
            cleanup.callback(source.close)
            context = await self._get_context_without_input(session_id)
            if context.running.session.live and not realtime:
                raise UsageError("a live session accepts a file only with realtime=true")
            context.running.paced = realtime
            context.running.rewind_input()
            context.producer.set_result(source.send_input)
            context.cleanup.push(cleanup.pop_all())

    async def delete_session(self, session_id: str) -> None:
        status = await self.controller.end_session(session_id)
        if context := self._contexts.get(session_id):
            if status.state == "running":
                context.task.abort_session("the session was deleted")
            await context.stop_outputs()
        await self.controller.delete_session(session_id)

    async def get_context(self, session_id: str) -> SessionContext:
        if session_id not in self._contexts:
            await load_session(self.bus, session_id)  # Raises NotFoundError.
            raise StateError(f"session {session_id} has ended, or runs on another gateway")
        return self._contexts[session_id]

    async def _get_context_without_input(self, session_id: str) -> SessionContext:
        if (context := await self.get_context(session_id)).producer.done() or not self._is_open(session_id):
            raise StateError(f"session {session_id} has ended, or already has its input")
        return context

    def _is_open(self, session_id: str) -> bool:
        return session_id in self._contexts and not self._contexts[session_id].task.has_ended

    def _can_resume(self, session_id: str) -> bool:
        return session_id not in self._running_ids and len(self._running_ids) < self.settings.max_sessions

    def _check_capacity(self, session_id: str) -> None:
        if session_id in self._running_ids:
            raise StateError(f"session {session_id} already exists")
        if len(self._running_ids) >= (limit := self.settings.max_sessions):
            metrics.REJECTED_SESSIONS.labels("gateway").inc()
            raise OverloadedError(f"this gateway is at its limit of {limit} sessions (max_sessions): retry later")

    async def _start_planned_session(self, plan: Plan, session: Session, document: Document) -> None:
        context = self._create_context(session, document)
        for output in plan.outputs.values():
            validate_output(output, session, context.get_restrictions(output))
        if plan.feed:
            source = await context.open_feed(plan.feed)
            context.cleanup.callback(source.close)
            session.timed_words, session.live = not source.is_audio, plan.realtime or source.live
            context.running.paced = plan.realtime and not source.live
            context.producer.set_result(source.send_input)
        elif plan.timed_words:
            context.producer.set_result(RunningSession.send_words_from_bus)
        await self._admit_session(context)

    def _create_context(
        self, session: Session, document: Document | None = None, previous_owner_position: int = 0
    ) -> SessionContext:
        """The feed and outputs that the settings declare have no access restrictions."""
        self._check_capacity(session.id)
        is_declared = previous_owner_position or (document and document.declared)
        declared_plan = next((plan for plan in self.settings.sessions if is_declared and plan.id == session.id), None)
        ownership = Ownership(self.bus, session.id, previous_owner_position) if self.bus.is_durable else None
        return SessionContext(self.bus, session, self.settings, document, declared_plan, ownership)

    async def _admit_session(self, context: SessionContext) -> None:
        """The admission completes even if the caller is cancelled, so that no session is left without its outputs."""
        with contextlib.ExitStack() as on_rejection:
            on_rejection.push(context.cleanup)
            self._check_capacity(session_id := context.running.session.id)
            on_rejection.pop_all()
        self._running_ids.add(session_id)
        metrics.SESSIONS.inc()
        context.task = SessionTask(context.running, context.send_input, self.tasks)
        context.task.add_end_callback(lambda: self._running_ids.discard(session_id))
        context.task.add_end_callback(metrics.SESSIONS.dec)
        context.task.add_end_callback(context.cleanup.close)
        await asyncio.wait([self.tasks.start_task(self._register_context(context), isolated=True)])
        await context.task.wait_until_open()

    async def _register_context(self, context: SessionContext) -> None:
        def remove_context(_: object) -> None:
            if self._contexts.get(session_id) is context:
                del self._contexts[session_id]

        session_id = context.running.session.id
        try:
            await context.task.wait_until_open()
        except LivesubError:
            return
        if previous_context := self._contexts.get(session_id):
            await previous_context.stop_outputs()
        self._contexts[session_id] = context
        context.outputs_task = self.tasks.start_task(context.run_outputs(), isolated=True)
        context.outputs_task.add_done_callback(remove_context)

    async def _migrate_session(self, session_id: str) -> None:
        """Acquire a session whose audio a client sends to its WebSocket, even if its owner is alive."""
        owner_log = subjects.get_owner_log(session_id)
        while not self._is_open(session_id) and (owner := await self.bus.get_last_entry(owner_log)):
            if not _accepts_sender(await self.bus.get_last_message(subjects.get_plan_log(session_id))):
                return
            with contextlib.suppress(ConflictError, StateError):
                await self._resume_session(session_id, owner.position)
                return
            await asyncio.sleep(0.02)

    async def _resume_session(self, session_id: str, previous_owner_position: int) -> SessionContext:
        session = await load_session(self.bus, session_id)
        plan = decode_plan(document := await self.bus.get_last_message(subjects.get_plan_log(session_id)))
        is_declared = any(declared.id == session_id for declared in self.settings.sessions)
        if document.declared and not is_declared and not self.bus.is_distributed:
            log.info("session %s ends, as the settings no longer declare it", session_id)
            await update_session(self.bus, session_id, lambda stored: setattr(stored, "ending", True))
            session.ending = True
        context = self._create_context(session, document, previous_owner_position)
        if feed := plan.feed:
            context.producer.set_result(lambda _: context.resume_feed(feed, plan.realtime))
        elif plan.timed_words:
            context.producer.set_result(RunningSession.send_words_from_bus)
        elif not _accepts_sender(document):
            context.producer.set_result(_fail_without_connection)
        await self._admit_session(context)
        metrics.FAILOVERS.labels("gateway").inc()
        log.warning("session %s was resumed", session_id)
        return context


async def _fail_without_connection(_: RunningSession) -> None:
    raise LivesubError("the server that received the session's input has stopped")


def _accepts_sender(document: Document) -> bool:
    plan = decode_plan(document)
    return bool(document.json) and not (document.is_implicit or plan.feed or plan.timed_words)
