"""Operator commands. Each updates a record on the bus, which the session's owner and workers watch."""

import asyncio
import contextlib
from collections.abc import Callable, MutableSequence

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.bus.session_languages import list_allowed_langs
from livesub.bus.session_store import load_session, update_session
from livesub.config.plans import MAX_LANGUAGES, Output, Plan
from livesub.config.settings import Settings
from livesub.config.validation import validate_model
from livesub.errors import NotFoundError, StateError, TooLargeError, UnavailableError, UsageError
from livesub.gateway.sessions.output_supervisor import validate_output
from livesub.gateway.sessions.session_factory import parse_glossary, replace_entries
from livesub.gateway.sessions.status import Status, decode_plan, get_status, wait_for_terminal_state
from livesub.text.blocklist import read_blocklist
from livesub.text.languages import AUTO, SOURCE, parse_target_language
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Document, LanguagePair, Session, Translator

MAX_LISTED_SESSIONS = 1000
END_TIMEOUT_S = 60


class SessionController:
    def __init__(self, bus: Bus, settings: Settings) -> None:
        self._bus, self._restrictions = bus, AccessRestrictions(settings.allow_hosts, settings.output_dir)

    async def get_status(self, session_id: str) -> Status:
        return await get_status(self._bus, session_id)

    async def list_sessions(self, after: str = "") -> list[Status]:
        """Return up to 1,000 sessions whose id is greater than `after`, ordered by id."""
        statuses = []
        session_ids = [session_id for session_id in await self._bus.list_session_ids("session") if session_id > after]
        for session_id in sorted(session_ids)[:MAX_LISTED_SESSIONS]:
            with contextlib.suppress(NotFoundError):
                statuses.append(await self.get_status(session_id))
            await asyncio.sleep(0)  # A local bus answers without yielding to other sessions.
        return statuses

    async def end_session(self, session_id: str) -> Status:
        """End the input, and wait until the last words are committed."""
        with contextlib.suppress(StateError):
            await self._update_session(session_id, lambda session: setattr(session, "ending", True))
        await wait_for_terminal_state(self._bus, await load_session(self._bus, session_id), END_TIMEOUT_S)
        return await self.get_status(session_id)

    async def delete_session(self, session_id: str) -> None:
        if (await self.end_session(session_id)).state == "running" or not await self.wait_for_release(session_id):
            raise UnavailableError(f"session {session_id} is still ending: retry later")
        await self._bus.delete_session(session_id)

    async def add_language(self, session_id: str, lang: str) -> Status:
        lang, session = parse_target_language(lang), await load_session(self._bus, session_id)
        if (await self._bus.get_last_message(subjects.get_commit_log(session_id, lang))).last:
            raise StateError(f"{lang} has ended in session {session_id}")
        for source_lang in sorted({session.source_lang, *list_allowed_langs(session)} - {lang, AUTO}):
            if lang != SOURCE:  # Load the model, or raise if none supports the pair.
                pair = LanguagePair(source_lang=source_lang, target_lang=lang)
                await self._bus.call_unary(subjects.MT_ENGINE, pair, Translator)

        def add_target(session: Session) -> None:
            if lang in session.removed_langs:
                session.removed_langs.remove(lang)
            _append_unique(session.target_langs, lang)
            if len(session.target_langs) > MAX_LANGUAGES:
                raise TooLargeError(f"a session may have {MAX_LANGUAGES} languages")

        return await self._update_session(session_id, add_target)

    async def remove_language(self, session_id: str, lang: str) -> Status:
        def remove_target(session: Session) -> None:
            session.target_langs.remove(code := _parse_target_language(session, lang))
            _append_unique(session.removed_langs, code)
            if not session.target_langs:
                raise StateError(f"{code} is the session's only language: end the session instead")

        return await self._update_session(session_id, remove_target)

    async def mute_language(self, session_id: str, lang: str) -> Status:
        """Clear the screen. Speech received before the language is unmuted is never committed."""
        return await self._update_session(
            session_id, lambda session: _append_unique(session.muted_langs, _parse_target_language(session, lang))
        )

    async def unmute_language(self, session_id: str, lang: str) -> Status:
        """Resume commits from the next sentence."""
        audio_ms = (await self.get_status(session_id)).audio_ms

        def remove_mute(session: Session) -> None:
            if (code := _parse_target_language(session, lang)) in session.muted_langs:
                session.muted_langs.remove(code)
                session.unmuted_ms[code] = audio_ms

        return await self._update_session(session_id, remove_mute)

    async def clear_screen(self, session_id: str, lang: str) -> Status:
        def increment_clears(session: Session) -> None:
            session.clears[_parse_target_language(session, lang)] += 1

        return await self._update_session(session_id, increment_clears)

    async def set_glossary(self, session_id: str, text: str) -> Status:
        terms = await asyncio.to_thread(parse_glossary, await load_session(self._bus, session_id), text)
        return await self._update_session(session_id, lambda session: replace_entries(session.glossary, terms))

    async def set_blocklist(self, session_id: str, text: str) -> Status:
        if not (entries := await asyncio.to_thread(read_blocklist, text)):
            raise UsageError("the blocklist has no entries: to mask nothing, remove it with DELETE or RemoveBlocklist")
        return await self._update_session(session_id, lambda session: replace_entries(session.blocklist, entries))

    async def remove_glossary(self, session_id: str) -> Status:
        return await self._update_session(session_id, lambda session: session.ClearField("glossary"))

    async def remove_blocklist(self, session_id: str) -> Status:
        return await self._update_session(session_id, lambda session: session.ClearField("blocklist"))

    async def set_output(self, session_id: str, name: str, output: Output | None) -> Status:
        """Add or replace the output `name`, or remove it if `output` is None."""

        async def update_plan(document: Document | None) -> Document:
            plan = decode_plan(document := document or Document(is_implicit=True))
            if not output and name not in plan.outputs:
                raise NotFoundError(f"session {session_id} has no output {name[:80]!r}")
            outputs = {key: value for key, value in (plan.outputs | {name: output}).items() if value}
            document.json = validate_model(Plan, dict(plan) | {"outputs": outputs}).model_dump_json()
            return document

        if output:
            await self._check_running(session_id)
            validate_output(output, await load_session(self._bus, session_id), self._restrictions)
        await FencedLog(self._bus, subjects.get_plan_log(session_id)).compare_and_append(update_plan)
        return await self.get_status(session_id)

    async def wait_for_release(self, session_id: str) -> bool:
        """Wait until the owner has released the session and so stopped writing. Return False on timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(END_TIMEOUT_S):
                while await self._bus.get_last_entry(subjects.get_owner_log(session_id)):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                return True
        return False

    async def _check_running(self, session_id: str) -> None:
        if (await self.get_status(session_id)).state != "running":
            raise StateError(f"session {session_id} has ended")

    async def _update_session(self, session_id: str, modify: Callable[[Session], None]) -> Status:
        await self._check_running(session_id)
        await update_session(self._bus, session_id, modify)
        return await self.get_status(session_id)


def _parse_target_language(session: Session, name: str) -> str:
    if (lang := parse_target_language(name)) not in session.target_langs:
        raise NotFoundError(f"session {session.id} is not translated into {lang}")
    return lang


def _append_unique(langs: MutableSequence[str], lang: str) -> None:
    if lang not in langs:
        langs.append(lang)
