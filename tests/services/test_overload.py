"""Live input that exceeds the models' throughput. See also the slow models in gateway/test_sessions.py."""

import asyncio

import pytest

from livesub import Livesub
from livesub.asr.service import _merge_chunks
from livesub.bus import commits
from livesub.bus.base import Entry
from livesub.gateway.sessions.running_session import RunningSession
from livesub.gateway.sessions.session_factory import build_session
from livesub.policy.commit_log import CommitLog
from livesub.publisher import commit_cache
from livesub.runtime import admission
from livesub.v1.messages_pb2 import AudioChunk, Commit, Session
from tests.support.commit_logs import CommitLogWriter, wait_for_condition
from tests.support.scripted import (
    WORD_MS,
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    join_text_by_language,
    synthesize_speech,
)
from tests.support.server import connect_audio_socket, run_server, wait_until

TALK = "We open a new library in the spring. It has a garden on the roof. Come and see it."
CHUNK_MS = 320


class BlockingMixin:
    """Blocks each model call until `released` is set."""

    def __init__(self):
        super().__init__()
        self.call_count, self.released = 0, asyncio.Event()

    async def wait_for_release(self):
        self.call_count += 1
        await self.released.wait()


class BlockingRecogniser(BlockingMixin, ScriptedRecogniser):
    async def transcribe_utterance(self, utterance):
        await self.wait_for_release()
        return await super().transcribe_utterance(utterance)


class BlockingDraftGenerator(BlockingMixin, ScriptedDraftGenerator):
    async def generate_drafts(self, request):
        await self.wait_for_release()
        async for draft in super().generate_drafts(request):
            yield draft


@pytest.mark.parametrize("role", ["recogniser", "draft_generator"])
async def test_overloaded_model_rejects_new_sessions_and_merges_pending_chunks(nats_url, role, monkeypatch):
    async def create_session(name):
        return await http.post("/v1/sessions", json={"id": name, "live": True, "chunk_ms": CHUNK_MS})

    async def has_capacity():
        return (await create_session("later")).is_success

    monkeypatch.setattr(admission, "TIME_CONSTANT_S", 0.02)
    model = BlockingRecogniser() if role == "recogniser" else BlockingDraftGenerator()
    async with run_server(create_scripted_container(**{role: model}, nats=nats_url)) as http:
        (await create_session("talk")).raise_for_status()
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(synthesize_speech(TALK))
            await wait_for_condition(lambda: model.call_count)
            await asyncio.sleep(0.5)  # Many times TIME_CONSTANT_S.
            response = await create_session("rejected")
            assert response.status_code == 503
            assert f"{model.name} is at capacity" in response.text
            assert (await http.get("/v1/sessions/rejected")).status_code == 404
            model.released.set()
        (await http.get("/v1/sessions/talk/languages/de/events")).raise_for_status()
        text = (await http.get("/v1/sessions/talk/languages/de/transcript?format=text")).text
        assert text.split() == TALK.upper().split()
        assert model.call_count < len(TALK.split()) * WORD_MS / CHUNK_MS / 2
        await wait_until(has_capacity)


async def test_gateway_at_max_sessions_rejects_new_ones_until_one_ends():
    async with run_server(max_sessions=1) as http:
        (await http.post("/v1/sessions", json={"id": "talk"})).raise_for_status()
        response = await http.post("/v1/sessions", json={"id": "next"})
        assert (response.status_code, "limit of 1 sessions" in response.text) == (503, True)
        (await http.delete("/v1/sessions/talk")).raise_for_status()
        (await http.post("/v1/sessions", json={"id": "next"})).raise_for_status()


async def test_every_skipped_word_is_within_a_gap(nats_url):
    async def send_speech(session):
        await session.send_audio(pcm)
        recogniser.released.set()

    source_words = [word for n in range(40) for word in (f"A{n}", f"B{n}", f"C{n}.")]
    pcm = synthesize_speech(" ".join(source_words))
    container = create_scripted_container(recogniser := BlockingRecogniser(), nats=nats_url)
    session = build_session(container.settings, Session(id="talk", live=True, chunk_ms=CHUNK_MS))
    async with Livesub(container) as livesub:
        async with RunningSession(livesub.bus, session) as running:
            await running.run_session(send_speech)
        log = [commit async for commit in commits.follow_commits(livesub.bus, "talk", "de")]
    gaps = [range(commit.start_ms, commit.end_ms) for commit in log if commit.gap]
    expected_words = [
        word for index, word in enumerate(source_words) if not any(index * WORD_MS in gap for gap in gaps)
    ]
    assert gaps
    assert join_text_by_language(log)["de"].replace(".", "").split() == [word.rstrip(".") for word in expected_words]


async def test_subscribers_behind_recent_commit_cache_receive_every_commit(bus, monkeypatch):
    async def read_seqs(subscription, count):
        return [(await anext(subscription)).seq for _ in range(count)]

    async def append_commits(count):
        for _ in range(count):
            await log.append_commit("word")

    monkeypatch.setattr(commit_cache, "RECENT_COMMIT_COUNT", 5)
    log, cache, session = CommitLogWriter(bus), commit_cache.CommitCache(bus), Session(id="talk")
    fast, slow, late = (cache.follow_commits(session, "de", 0) for _ in range(3))
    await append_commits(2)
    assert await read_seqs(fast, 2) == await read_seqs(slow, 2) == [1, 2]
    await append_commits(300)
    assert await read_seqs(fast, 300) == list(range(3, 303))
    await log.append_commit(last=True)
    assert [commit.seq async for commit in late] == list(range(1, 304))
    assert [commit.seq async for commit in slow] == list(range(3, 304))
    assert [commit.seq async for commit in fast] == [303]
    assert [commit async for commit in cache.follow_commits(session, "de", 999)] == []


def test_only_audio_that_has_waited_too_long_is_skipped():
    backlog = [Entry(AudioChunk(start_ms=800 * index, pcm=bytes(32 * 800)), index, {}) for index in range(32)]
    kept = [entry.message.start_ms for step in _merge_chunks(backlog) for entry in step]
    assert kept == list(range(4800, 25_600, 800))


async def test_possible_start_of_a_blocked_phrase_is_masked_at_a_gap(bus):
    log = CommitLog(bus, session := Session(id="talk", blocklist=["darn it all"]), "de", bytes(32))
    await log.apply_session_update(session)
    log.stage_text("Oh darn it", 0, 900)
    await log.flush_commit(Commit.Checkpoint())
    await (successor := CommitLog(bus, session, "de", bytes(32))).restore_checkpoint()
    await successor.apply_session_update(session)
    successor.stage_abort()
    await successor.flush_commit(Commit.Checkpoint())
    await successor.end_log("")
    assert "".join([commit.text async for commit in commits.follow_commits(bus, "talk", "de")]) == "Oh **** **"
