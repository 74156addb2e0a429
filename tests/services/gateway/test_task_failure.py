"""A session's background task that raises is logged and fails that session only."""

import asyncio

import pytest

from livesub import Livesub
from livesub.gateway.sessions.failover import Ownership
from livesub.gateway.sessions.output_supervisor import OutputSupervisor
from livesub.gateway.sessions.session_manager import SessionManager
from livesub.gateway.sessions.worker_supervisor import WorkerSupervisor
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Session
from tests.support.audio_files import encode_wav
from tests.support.scripted import ScriptedRecogniser, create_scripted_container, synthesize_speech
from tests.support.server import get_transcript_text, run_server, wait_until

PRIVATE_TEXT = "confidential"

pytestmark = pytest.mark.usefixtures("no_task_left")


def raise_key_error(*_):
    raise KeyError(PRIVATE_TEXT)


async def raise_key_error_async(*_):
    raise_key_error()


def get_logged_errors(caplog):
    return "".join(record.getMessage() for record in caplog.records if record.levelname == "ERROR")


async def test_on_verdict_error_is_logged_and_raised_to_caller(nats_url, caplog):
    media = encode_wav(synthesize_speech("One two three four five six."))
    async with asyncio.timeout(60), Livesub(create_scripted_container(nats=nats_url)) as livesub:
        with pytest.raises(KeyError, match=PRIVATE_TEXT):
            async for _ in livesub.translate(media, on_verdict=raise_key_error):
                pass
    assert "KeyError" in get_logged_errors(caplog)


@pytest.mark.parametrize(
    ("owner", "method_name"),
    [
        (WorkerSupervisor, "follow_session_updates"),
        (Ownership, "wait_for_new_owner"),
        (OutputSupervisor, "follow_plan"),
    ],
)
async def test_task_failure_is_logged_and_fails_only_its_session(nats_server, owner, method_name, monkeypatch, caplog):
    async def get_german_error():
        return (await http.get("/v1/sessions/failing")).json()["languages"]["de"]["error"]

    async with run_server(nats=nats_server) as http:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method_name, raise_key_error_async)
            (await http.post("/v1/sessions", json={"id": "failing"})).raise_for_status()
            assert await wait_until(get_german_error) == "failed with KeyError"
        status = (await http.get("/v1/sessions/failing")).json()
        assert (status["state"], status["error"]) == ("failed", "failed with KeyError")

        (await http.post("/v1/sessions", json={"id": "other"})).raise_for_status()
        await http.put("/v1/sessions/other/media", content=encode_wav(synthesize_speech("Good day.")).getvalue())
        await http.get("/v1/sessions/other/languages/de/events")  # Returns at the session's end.
        assert await get_transcript_text(http, "other") == "GOOD DAY."
    assert "KeyError" in get_logged_errors(caplog)
    assert PRIVATE_TEXT not in caplog.text


async def test_task_failure_is_raised_to_adapter_but_not_to_server(monkeypatch):
    class BlockingRecogniser(ScriptedRecogniser):
        """Keeps the chunk pending, so that `wait_for_commits` cannot return before the failure."""

        async def transcribe_utterance(self, utterance):
            await asyncio.Event().wait()

    async def fail_after_first_chunk(_):
        await chunk_sent.wait()
        raise_key_error()

    monkeypatch.setattr(WorkerSupervisor, "follow_session_updates", fail_after_first_chunk)
    container, server_tasks, chunk_sent = create_scripted_container(BlockingRecogniser()), TaskSet(), asyncio.Event()
    async with asyncio.timeout(60), Livesub(container) as livesub:
        async with SessionManager(livesub.bus, container.settings, server_tasks).open_handle(Session()) as handle:
            await handle.send_audio(synthesize_speech("One two three."))
            chunk_sent.set()
            with pytest.raises(KeyError):
                await handle.wait_for_commits()
            with pytest.raises(KeyError):
                await handle.finish_session()
        await server_tasks.cancel_tasks()
    assert server_tasks.failure is None
