import asyncio
from contextlib import aclosing

import pytest

from livesub.bus import session_store, subjects
from livesub.errors import LivesubError, NotFoundError
from livesub.v1.messages_pb2 import Session, Word


async def mute_language(bus, lang):
    await session_store.update_session(bus, "talk", lambda session: session.muted_langs.append(lang))


async def test_update_requires_session_and_concurrent_updates_all_apply(bus):
    with pytest.raises(NotFoundError, match="no session talk"):
        await mute_language(bus, "de")
    await bus.append_message(subjects.get_session_log("talk"), Session(id="talk"))
    await asyncio.gather(*(mute_language(bus, lang) for lang in ("de", "fr", "it")))
    assert sorted((await session_store.load_session(bus, "talk")).muted_langs) == ["de", "fr", "it"]


async def test_failure_to_apply_update_fails_worker_call(bus, caplog):
    async def apply_update(session):
        if session.muted_langs:
            raise LivesubError("cannot mute")

    async def run_worker(session):
        async with session_store.apply_session_updates(bus, session, apply_update):
            yield Word()
            await asyncio.Event().wait()

    await bus.append_message(subjects.get_session_log("talk"), session := Session(id="talk"))
    await bus.register_handler("worker", Session, run_worker)
    with pytest.raises(LivesubError, match="cannot mute"):
        async with aclosing(bus.call_streaming("worker", session, Word)) as replies:
            async for _ in replies:
                await mute_language(bus, "de")
    assert "cannot mute" in caplog.text
