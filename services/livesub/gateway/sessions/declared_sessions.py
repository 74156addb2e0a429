"""At a gateway's start, makes the stored sessions match those that its settings declare."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.bus.lifecycle import State
from livesub.bus.session_store import load_session, update_session
from livesub.bus.status_store import load_status
from livesub.config.plans import Plan
from livesub.config.settings import Settings
from livesub.errors import ConflictError, StateError, UsageError
from livesub.gateway.sessions.declaration import Declaration
from livesub.gateway.sessions.failover import Ownership
from livesub.gateway.sessions.retention import rename_ended_session
from livesub.gateway.sessions.running_session import CLOSE_TIMEOUT_S
from livesub.gateway.sessions.session_context import SessionContext
from livesub.gateway.sessions.session_factory import MAX_LIST_BYTES, build_session_from_plan
from livesub.text.files import read_text_file
from livesub.v1.messages_pb2 import Document, Session

log = logging.getLogger(__name__)

LEASE_WAIT_S = 2.5


@dataclass
class DeclaredSessions:
    bus: Bus
    settings: Settings
    start_session: Callable[[Plan, Session, Document], Awaitable[None]]
    resume_session: Callable[[str, int], Awaitable[SessionContext]]  # Takes the previous owner's position.

    async def apply_all(self) -> None:
        for plan in self.settings.sessions:
            with contextlib.suppress(StateError, ConflictError):  # Another gateway was first.
                await self._apply_declaration(await asyncio.to_thread(self._read_declaration, plan))

    def _read_declaration(self, plan: Plan) -> Declaration:
        paths = {"glossary": plan.glossary, "blocklist": plan.blocklist}
        texts = {name: read_text_file(Path(path), MAX_LIST_BYTES) for name, path in paths.items() if path}
        if texts.get("glossary") == "":
            raise UsageError(f"the glossary {plan.glossary} is empty")
        return Declaration(plan, build_session_from_plan(self.settings, plan.model_copy(update=texts)))

    async def _apply_declaration(self, declaration: Declaration) -> None:
        """Create the session, or apply the edits to it and take it over. If it cannot continue, run it again."""
        bus, session_id = self.bus, declaration.session.id
        plan_log, owner_log = subjects.get_plan_log(session_id), subjects.get_owner_log(session_id)
        if entry := await bus.get_last_entry(subjects.get_session_log(session_id)):
            stored, document = entry.message, await bus.get_last_message(plan_log)
            state, is_edited = (await load_status(bus, stored)).state, declaration.differs_from(document)
            can_continue = declaration.can_continue(stored, document)
            if state in (State.STARTING, State.RUNNING) and not stored.ending and can_continue:
                if is_edited:
                    await self._edit_session(declaration, document)
                return
            is_stream = stored.live and not declaration.plan.realtime
            must_rerun = (is_edited and document.declared) or not can_continue or (is_stream and not bus.is_distributed)
            if state != State.FAILED and not must_rerun:
                log.warning("session %s has ended: to run it again, delete it and restart", session_id)
                return
            await self._close_stored_session(session_id)
            await Ownership(bus, session_id).acquire_ownership()  # Excludes other gateways until the deletion.
            if (await load_session(bus, session_id)).created_unix_s == stored.created_unix_s:
                await rename_ended_session(bus, stored)
        elif (owner := await bus.get_last_entry(owner_log)) and not await self._is_alive(owner.message.holder):
            await bus.delete_session(session_id)  # Its owner died before the session had started.
        await self.start_session(declaration.plan, declaration.session, declaration.document)

    async def _is_alive(self, holder: str) -> bool:
        """An unknown holder is presumed alive until its lease has had time to arrive."""
        await asyncio.sleep(LEASE_WAIT_S * self.bus.is_distributed)
        return self.bus.is_holder_alive(holder)

    async def _edit_session(self, declaration: Declaration, document: Document) -> None:
        async def edit_document(latest: Document | None) -> Document:
            return declaration.edit_document(latest or document)

        session_id = declaration.session.id
        await update_session(self.bus, session_id, lambda session: declaration.edit_session(session, document))
        await FencedLog(self.bus, subjects.get_plan_log(session_id)).compare_and_append(edit_document)
        log.info("session %s: its entry in the settings has changed", session_id)
        if owner := await self.bus.get_last_entry(subjects.get_owner_log(session_id)):
            await self.resume_session(session_id, owner.position)  # Its owner may have the old settings.

    async def _close_stored_session(self, session_id: str) -> None:
        if owner := await self.bus.get_last_entry(subjects.get_owner_log(session_id)):
            await update_session(self.bus, session_id, lambda session: setattr(session, "ending", True))
            context = await self.resume_session(session_id, owner.position)
            await asyncio.wait([context.task.outcome], timeout=CLOSE_TIMEOUT_S)
            context.task.abort_session("its entry in the settings has changed")
            await context.stop_outputs()
