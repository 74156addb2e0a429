"""Replicas on a real NATS server, each with its own connection. `make chaos` kills real processes."""

import asyncio
import contextlib
import json
import re

import pytest
from websockets.exceptions import ConnectionClosedError

from livesub.app.server import Server
from livesub.app.service_container import WORKER_SERVICES, open_bus
from livesub.bus import commits, subjects
from livesub.config.settings import Settings
from livesub.errors import ConflictError
from livesub.gateway.sessions import resumable_input
from livesub.gateway.sessions.failover import Ownership, OwnershipLostError
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_factory import build_session
from livesub.gateway.sessions.status_writer import StatusWriter
from livesub.v1.messages_pb2 import Assignment, AudioChunk, Owner, Progress, Session
from tests.support.audio_files import encode_wav
from tests.support.caption_server import run_caption_server
from tests.support.commit_logs import wait_for_condition
from tests.support.file_server import run_file_server
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)
from tests.support.server import connect_sender, run_server, wait_until

TALK = "We open a new library in the spring. It has a garden on the roof. Come and see it."
PCM = synthesize_speech(TALK)
SPLIT_OFFSET = len(PCM) // 2 + 1  # In the middle of a sentence, a chunk and a sample.

pytestmark = pytest.mark.slow


class StepBarrier:
    """Blocks a model at call number `step` until `released` is set."""

    def __init__(self, step):
        self._remaining_steps, self.reached, self.released = step, asyncio.Event(), asyncio.Event()

    async def count_step(self):
        self._remaining_steps -= 1
        if not self._remaining_steps:
            self.reached.set()
            await self.released.wait()


def create_blocking_container(service, barrier, **settings):
    class BlockingRecogniser(ScriptedRecogniser):
        async def transcribe_utterance(self, utterance):
            await barrier.count_step()
            return await super().transcribe_utterance(utterance)

    class BlockingDraftGenerator(ScriptedDraftGenerator):
        async def generate_drafts(self, request):
            await barrier.count_step()
            async for draft in super().generate_drafts(request):
                yield draft

    models = (BlockingRecogniser(), None) if service == "asr" else (None, BlockingDraftGenerator())
    return create_scripted_container(*models, **settings)


@pytest.fixture
async def nats(nats_server):
    async with asyncio.timeout(120), open_bus(Settings(nats=nats_server)) as bus:
        yield bus


async def read_commits(bus, lang="de"):
    log = [commit async for commit in commits.follow_commits(bus, "talk", lang, 1)]
    assert not log[-1].error
    return log


async def send_remaining_audio(http):
    async with connect_sender(http) as socket:
        received = json.loads(await socket.recv())["received_bytes"]
        await socket.send(PCM[received:])
    return received


async def read_until_closed(socket):
    async for _ in socket:
        pass


async def get_latest_commit(bus):
    return await bus.get_last_entry(subjects.get_commit_log("talk", "de"))


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.parametrize("service", ["asr", "policy"])
async def test_paused_worker_is_fenced_by_its_replacement(nats, nats_server, service, step):
    async def run_worker(name, resumes=False):
        assignment = Assignment(session=session, target_lang="de" * (name == "policy"), resumes=resumes)
        async for _ in nats.call_streaming(name, assignment, Progress):
            pass

    container = create_blocking_container(service, barrier := StepBarrier(step), nats=nats_server)
    session = build_session(container.settings, Session(id="talk"))
    for start in range(0, len(PCM), size := 32 * 800):
        chunk = AudioChunk(start_ms=start // 32, pcm=PCM[start : start + size], last=start + size >= len(PCM))
        await nats.append_message(subjects.get_audio_log("talk"), chunk)
    async with Server(container, WORKER_SERVICES):
        other = asyncio.create_task(run_worker("policy" if service == "asr" else "asr"))
        paused = asyncio.create_task(run_worker(service))
        await barrier.reached.wait()
        await run_worker(service, resumes=True)
        barrier.released.set()
        with pytest.raises(ConflictError):
            await paused
        await other
    assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


async def test_paused_gateway_can_neither_append_nor_end_session(nats, nats_server):
    container = create_scripted_container(nats=nats_server)
    session = build_session(container.settings, Session(id="talk"))
    async with Server(container, WORKER_SERVICES), contextlib.AsyncExitStack() as first:
        old = await first.enter_async_context(RunningSession(nats, session, ownership=Ownership(nats, "talk")))
        await old.send_audio(PCM[:SPLIT_OFFSET])
        owner_entry = await nats.get_last_entry(subjects.get_owner_log("talk"))
        ownership = Ownership(nats, "talk", previous_owner_position=owner_entry.position)
        async with RunningSession(nats, session, failover_timeout_s=60, ownership=ownership) as new:
            latest_entry = await nats.get_last_entry(subjects.get_audio_log("talk"))
            send_task = asyncio.create_task(old.send_audio(synthesize_speech("These words come too late.")))
            assert not (await asyncio.wait([send_task], timeout=0.3))[0]
            with pytest.raises(OwnershipLostError):
                await old.run_session(lambda _: send_task)
            await first.aclose()
            assert await nats.get_last_entry(subjects.get_audio_log("talk")) == latest_entry
            await new.run_session(lambda _: new.send_audio(PCM[new.received_bytes :]))
    assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


async def test_paused_gateway_cannot_overwrite_output_position(nats):
    session, ownership = Session(id="talk"), Ownership(nats, "talk")
    await ownership.acquire_ownership()
    await (old := StatusWriter(nats, session, ownership)).create_record()
    old.record.unsent["zoom"] = 7
    await old.store_record()
    successor = Ownership(nats, "talk", (await nats.get_last_entry(subjects.get_owner_log("talk"))).position)
    await successor.acquire_ownership()
    await (new := StatusWriter(nats, session, successor)).resume_record()
    assert new.record.unsent == {"zoom": 7}
    with pytest.raises(OwnershipLostError):
        await old.store_record()


async def test_new_mt_engine_replica_serves_running_sessions_without_configured_language(nats, nats_server):
    class BlockingDraftGenerator(ScriptedDraftGenerator):
        """Blocks until the second replica has received a request."""

        async def generate_drafts(self, request):
            if busy:
                await wait_for_condition(lambda: second.requests)
            async for draft in super().generate_drafts(request):
                yield draft

    async def has_two_replicas():
        return sum(call in lease.serves for lease in nats._calls.leases.list_leases()) == 2

    busy, second = False, ScriptedDraftGenerator()
    call = "shared." + subjects.format_draft_call_name(ScriptedDraftGenerator.name, "en", "de")
    container = create_scripted_container(draft_generator=BlockingDraftGenerator(), nats=nats_server)
    async with Server(container, WORKER_SERVICES), contextlib.AsyncExitStack() as cleanup:
        sessions = [
            await cleanup.enter_async_context(RunningSession(nats, build_session(container.settings, Session(id=name))))
            for name in ("talk", "other")
        ]
        await cleanup.enter_async_context(
            Server(create_scripted_container(draft_generator=second, nats=nats_server, to=[]), ["mt-engine"])
        )
        await wait_until(has_two_replicas)
        busy = True
        await asyncio.gather(*(session.run_session(lambda running: running.send_audio(PCM)) for session in sessions))
    assert second.requests
    assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


async def test_new_session_retries_on_another_replica_after_dead_one(nats, nats_server):
    container = create_scripted_container(nats=nats_server)
    async with open_bus(container.settings) as dead:
        await create_scripted_container().register_services(dead, ["asr"])
        assert await nats.has_handler("asr")
        await dead._client.close()
        async with Server(container, ["aligner", "mt-engine", "policy"]):
            running = RunningSession(nats, build_session(container.settings, Session(id="talk")), failover_timeout_s=60)
            open_task = asyncio.create_task(running.__aenter__())
            await wait_for_condition(lambda: nats._calls._outgoing)
            await create_scripted_container().register_services(nats, ["asr"])
            await open_task
            await running.run_session(lambda _: running.send_audio(PCM))
            await running.__aexit__(None, None, None)
    assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


async def test_recording_and_outputs_resume_on_another_gateway(nats, nats_server, tmp_path):
    def read_saved_words():
        return re.findall(r"[A-Z]+\.?", "".join(file.read_text() for file in tmp_path.glob("*.srt")))

    def get_posted_words():
        return "".join(body for body in caption_server.accepted.values()).split()

    (tmp_path / "talk.wav").write_bytes(encode_wav(PCM).read())
    settings = {"nats": nats_server, "allow_hosts": "127.0.0.1", "output_dir": tmp_path}
    with run_file_server(tmp_path) as origin:
        async with (
            Server(create_blocking_container("asr", barrier := StepBarrier(5), **settings), WORKER_SERVICES),
            run_caption_server() as caption_server,
        ):
            caption_server.script = ["lose", *[500] * 1000]  # Only the first caption is accepted.
            outputs = {
                "file": {"kind": "file", "lang": "de", "path": "talk.srt"},
                "zoom": {"kind": "zoom", "lang": "de", "url": caption_server.url},
            }
            async with run_server(services=["gateway"], **settings) as first:
                plan = {"id": "talk", "feed": f"{origin.url}/talk.wav", "outputs": outputs}
                (await first.post("/v1/sessions", json=plan)).raise_for_status()
                await barrier.reached.wait()
                await wait_for_condition(lambda: caption_server.accepted and read_saved_words())
            caption_server.script = []
            async with run_server(services=["gateway"], **settings):
                assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}
                await wait_for_condition(lambda: get_posted_words()[-1:] == read_saved_words()[-1:] == ["IT."])
    assert read_saved_words() == get_posted_words() == TALK.upper().split()


async def test_live_feed_resumes_on_another_gateway_with_gap(nats, nats_server):
    async def serve_stream(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            header = bytearray(encode_wav(b"").read())
            header[4:8] = header[40:44] = b"\xff" * 4
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + header + synthesize_speech(f"{script} <4000>"))
            await reader.read()

    async def read_commits_until(text):
        received = []
        async with contextlib.aclosing(commits.follow_commits(nats, "talk", "de")) as log:
            while not "".join(commit.text for commit in received).endswith(text):
                received.append(await anext(log))
        return received

    settings, script = {"nats": nats_server, "allow_hosts": "127.0.0.1"}, "This comes first."
    async with (
        await asyncio.start_server(serve_stream, "127.0.0.1", 0) as origin,
        Server(create_scripted_container(**settings), WORKER_SERVICES),
    ):
        async with run_server(services=["gateway"], **settings) as first:
            plan = {"id": "talk", "feed": f"http://127.0.0.1:{origin.sockets[0].getsockname()[1]}/live.wav"}
            (await first.post("/v1/sessions", json=plan)).raise_for_status()
            await read_commits_until("FIRST.")
        script = "And this later."
        async with run_server(services=["gateway"], **settings):
            received = await read_commits_until("LATER.")
    assert join_text_by_language(received) == {"de": "THIS COMES FIRST. AND THIS LATER."}
    (gap,) = [commit for commit in received if commit.gap]
    assert 960 <= gap.start_ms < gap.end_ms <= received[-1].start_ms


async def test_repeated_upload_resumes_after_full_restart(nats, nats_server):
    async def upload_media(http):
        return (await http.put("/v1/sessions/talk/media", content=encode_wav(PCM).read())).is_success

    async with run_server(create_blocking_container("asr", barrier := StepBarrier(3), nats=nats_server)) as first:
        (await first.post("/v1/sessions", json={"id": "talk", "chunk_ms": 500})).raise_for_status()
        assert await upload_media(first)
        await barrier.reached.wait()
    async with run_server(nats=nats_server) as second:
        await wait_until(lambda: upload_media(second))
        assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


@pytest.mark.parametrize("service_restarts", [True, False])
async def test_session_without_standby_waits_for_failover_timeout(nats, nats_server, service_restarts):
    settings = {"nats": nats_server, "failover_s": 600 if service_restarts else 0.5}
    async with run_server(services=["gateway", "asr", "aligner", "policy"], **settings) as http:
        async with Server(create_blocking_container("mt-engine", barrier := StepBarrier(3), **settings), ["mt-engine"]):
            (await http.post("/v1/sessions", json={"id": "talk"})).raise_for_status()
            await send_remaining_audio(http)
            await barrier.reached.wait()
        async with Server(create_scripted_container(**settings), ["mt-engine"] * service_restarts):
            log = [commit async for commit in commits.follow_commits(nats, "talk", "de")]
    assert TALK.upper().startswith(text := join_text_by_language(log)["de"])
    assert (text == TALK.upper(), "mt-engine" in log[-1].error) == (service_restarts, not service_restarts)


async def test_sender_resumes_on_another_gateway(nats, nats_server):
    async with run_server(nats=nats_server) as first, run_server(services=["gateway"], nats=nats_server) as second:
        (await first.post("/v1/sessions", json={"id": "talk"})).raise_for_status()
        async with connect_sender(first) as old:
            await old.recv()
            await old.send(PCM[:SPLIT_OFFSET])
            await wait_until(lambda: get_latest_commit(nats))
            assert 0 < await send_remaining_audio(second) <= SPLIT_OFFSET
            with pytest.raises(ConnectionClosedError, match="another gateway"):
                await read_until_closed(old)
        assert join_text_by_language(await read_commits(nats)) == {"de": TALK.upper()}


@pytest.mark.parametrize("dropped", [True, False], ids=["dropped", "half-open"])
async def test_sender_reconnects_to_same_gateway(nats_url, dropped):
    async with run_server(nats=nats_url) as http:
        (await http.post("/v1/sessions", json={"id": "talk"})).raise_for_status()
        async with connect_sender(http) as old:
            await old.recv()
            await old.send(PCM[:SPLIT_OFFSET])
            while json.loads(await old.recv())["stored_bytes"] < SPLIT_OFFSET - 32 * 850:
                pass
            if dropped:
                old.transport.abort()
            assert await send_remaining_audio(http) == SPLIT_OFFSET
            with pytest.raises(ConnectionClosedError, match=None if dropped else "another sender"):
                await read_until_closed(old)
        events = (await http.get("/v1/sessions/talk/languages/de/events")).text.splitlines()
    assert "".join(json.loads(line[5:])["text"] for line in events if line.startswith("data:")) == TALK.upper()


async def test_reconnect_timeout_fails_session_after_last_commit(nats, nats_server, monkeypatch):
    monkeypatch.setattr(resumable_input, "RECONNECT_TIMEOUT_S", 0.1)
    async with run_server(nats=nats_server) as http:
        (await http.post("/v1/sessions", json={"id": "talk"})).raise_for_status()
        async with connect_sender(http) as socket:
            await socket.recv()
            await socket.send(PCM)
            await socket.close(1001)
        log = [commit async for commit in commits.follow_commits(nats, "talk", "de")]
    assert join_text_by_language(log) == {"de": TALK.upper()}
    assert "no audio came" in log[-1].error


async def test_owner_log_of_expired_session_is_deleted(nats, nats_server):
    async def is_owner_log_deleted():
        return not await nats.list_session_ids("owner")

    await nats.append_message(subjects.get_owner_log("talk"), Owner(holder="gone"))
    async with run_server(services=["gateway"], nats=nats_server):
        await wait_until(is_owner_log_deleted)


@pytest.mark.parametrize("step", [3, 6, 8])
@pytest.mark.parametrize("service", ["asr", "mt-engine"])
async def test_restart_around_a_change_of_language_keeps_each_sentence(nats, nats_server, service, step):
    async def upload_media(http):
        return (await http.put("/v1/sessions/talk/media", content=encode_wav(pcm).read())).is_success

    english, german = "We open a new library in the spring.", "Sie hat einen Garten auf dem Dach."
    pcm = synthesize_speech(f"<en> {english} <1200> <de> {german} <1200> <en> {english} <1200> {english}")
    async with run_server(create_blocking_container(service, barrier := StepBarrier(step), nats=nats_server)) as first:
        (await first.post("/v1/sessions", json={"id": "talk", "from": "en,de"})).raise_for_status()
        assert await upload_media(first)
        await barrier.reached.wait()
    async with run_server(nats=nats_server) as second:
        await wait_until(lambda: upload_media(second))
        text = join_text_by_language(await read_commits(nats))["de"]
    assert text == f"{english.upper()} {german} {english.upper()} {english.upper()}"
