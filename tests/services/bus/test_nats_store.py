"""A NATS store that an earlier release wrote, that is lost, or that is full."""

import asyncio
import json
import time

import nats
import pytest
from nats.js.api import StreamConfig

from livesub.app.service_container import open_bus
from livesub.bus import subjects
from livesub.config.settings import Settings
from livesub.errors import UnavailableError
from livesub.v1.messages_pb2 import AudioChunk, Commit, Document, Owner, Session, TimedWords, Transcript, Word
from tests.support.commit_logs import wait_for_condition
from tests.support.scripted import synthesize_speech
from tests.support.server import connect_audio_socket, get_status, get_transcript_text, run_server, wait_until

pytestmark = pytest.mark.slow

WEEK_S, MIB = 168 * 3600, 2**20
# As commit feac776 created them: the age limit, the size limit in MiB, and the messages per subject.
FORMAT_1_STREAMS = {
    "session": (WEEK_S, 256, 1),
    "plan": (WEEK_S, 16, 1),
    "report": (WEEK_S, 16, 1),
    "owner": (0, 16, 1),
    "clock": (WEEK_S, 16, -1),
    "audio": (600, 512, -1),
    "words": (86400, 256, -1),
    "transcript": (86400, 256, -1),
    "commit": (WEEK_S, 256, -1),
}


@pytest.fixture
async def jetstream(nats_server):
    async with await nats.connect(nats_server) as client:
        yield client.jetstream()


async def create_format_1_streams(jetstream, commit_age_s=WEEK_S):
    for kind, (age_s, size_mib, count) in FORMAT_1_STREAMS.items():
        config = StreamConfig(
            f"LIVESUB_{kind.upper()}",
            subjects=[f"livesub.*.{kind}" + ".*" * (kind == "commit")],
            max_age=commit_age_s if kind == "commit" else age_s,
            max_bytes=size_mib * MIB,
            max_msgs_per_subject=count,
        )
        await jetstream.add_stream(config)


def build_words(*texts, start_ms=0):
    return [
        Word(text=text, start_ms=start_ms + 300 * at, end_ms=start_ms + 300 * (at + 1)) for at, text in enumerate(texts)
    ]


async def write_format_1_session(jetstream, session_id, age_s, **messages):
    """Only fields that commit feac776 had are set."""
    session = Session(id=session_id, source_lang="en", target_langs=["de"], policy="alignatt", latency="low")
    session.chunk_ms, session.timed_words, session.created_unix_s = 850, True, time.time() - age_s
    plan = {"id": session_id, "feed": None, "source": "", "to": ["de"], "timed_words": True, "outputs": {}}
    report = {"error": "", "feed": "", "trouble": "", "outputs": {}, "unsent": {}}
    records = {
        "session": [session],
        "plan": [Document(json=json.dumps(plan))],
        "report": [Document(json=json.dumps(report))],
    }
    for kind, entries in (records | messages).items():
        for message in entries:
            await jetstream.publish(
                f"livesub.{session_id}.{kind}" + ".de" * (kind == "commit"), message.SerializeToString()
            )


async def test_ended_and_running_sessions_of_format_1_open_whole(jetstream, nats_server):
    await create_format_1_streams(jetstream)
    text, end = (
        Commit(lang="de", seq=1, text="GOOD DAY.", final=True, audio_ms=850),
        Commit(lang="de", seq=2, last=True),
    )
    await write_format_1_session(jetstream, "ended", 3600, commit=[text, end])
    await write_format_1_session(jetstream, "failed", 3600, commit=[text, Commit(seq=2, last=True, error="no feed")])
    await write_format_1_session(jetstream, "expired", 3600)
    words = build_words("We", " open", " a", " new", " library")
    checkpoint = Commit.Checkpoint(transcript_seq=1, accepted="WE OPEN", looked_at=[0, 1], covered_ms=600, airing=True)
    await write_format_1_session(
        jetstream,
        "running",
        60,
        owner=[Owner(holder="stopped")],
        words=[TimedWords(words=words)],
        transcript=[Transcript(seq=1, audio_ms=1500, open=words, stable_words=5, checkpoint={"input_after": 1})],
        commit=[Commit(lang="de", seq=1, text="WE OPEN", audio_ms=1500, end_ms=600, checkpoint=checkpoint)],
    )
    async with run_server(nats=nats_server) as http:
        states = {
            status["id"]: (status["state"], status["error"]) for status in (await http.get("/v1/sessions")).json()
        }
        assert states == {
            "ended": ("ended", ""),
            "expired": ("ended", ""),
            "failed": ("failed", "no feed"),
            "running": ("running", ""),
        }
        assert await get_transcript_text(http, "ended") == await get_transcript_text(http, "failed") == "GOOD DAY."
        assert (await http.delete("/v1/sessions/expired")).status_code == 204
        last_words = TimedWords(words=build_words("today.", start_ms=1500), last=True)
        await jetstream.publish("livesub.running.words", last_words.SerializeToString())
        await http.get("/v1/sessions/running/languages/de/events")
        assert await get_transcript_text(http, "running") == "WE OPEN A NEW LIBRARY TODAY."
        assert (await get_status(http, "running"))["state"] == "ended"
    assert not (await jetstream.stream_info("LIVESUB_COMMIT")).config.max_age


@pytest.mark.parametrize("commit_age_s", [0, 5 * WEEK_S])
async def test_an_operators_retention_is_kept(jetstream, nats_server, commit_age_s):
    await create_format_1_streams(jetstream, commit_age_s)
    await write_format_1_session(
        jetstream, "old", 2 * WEEK_S, commit=[Commit(seq=1, text="OLD."), Commit(seq=2, last=True)]
    )
    async with run_server(nats=nats_server) as http:
        await asyncio.sleep(0.5)
        assert await get_transcript_text(http, "old") == "OLD."
    assert (await jetstream.stream_info("LIVESUB_COMMIT")).config.max_age == commit_age_s


async def test_session_continues_after_its_streams_are_deleted(jetstream, nats_server):
    async def get_response_status(path):
        return (await http.get(path)).status_code

    async def is_unhealthy():
        return await get_response_status("/healthz") == 503

    async def is_restored():
        return await get_response_status("/v1/sessions/talk") == 200

    async with run_server(nats=nats_server) as http:
        await http.post("/v1/sessions", json={"id": "talk"})
        async with connect_audio_socket(http, "talk") as socket:
            await socket.send(synthesize_speech("One two three. Four five six seven"))
            await wait_until(lambda: get_transcript_text(http, "talk"))
            await asyncio.sleep(0.5)
            for stream in await jetstream.streams_info():
                await jetstream.delete_stream(stream.config.name)
            await wait_until(is_unhealthy)
            await wait_until(is_restored)
            await socket.send(synthesize_speech("eight. Nine ten."))
        await http.get("/v1/sessions/talk/languages/de/events")
        assert await get_transcript_text(http, "talk") == "ONE TWO THREE. FOUR FIVE SIX SEVEN EIGHT. NINE TEN."
        assert await get_response_status("/healthz") == 200


async def test_refusal_for_lack_of_storage_is_named(jetstream, nats_server):
    await jetstream.add_stream(
        StreamConfig("LIVESUB_AUDIO", subjects=["livesub.*.audio"], max_bytes=1000, discard="new")
    )
    async with open_bus(Settings(nats=nats_server, failover_s=1)) as bus:
        append = asyncio.create_task(bus.append_message(subjects.get_audio_log("talk"), AudioChunk(pcm=bytes(2000))))
        await wait_for_condition(lambda: "lacks storage" in bus.outage)
        with pytest.raises(UnavailableError, match=r"NATS lacks storage: .*bytes"):
            await append


async def test_lease_of_a_later_release_is_read(nats_server):
    lease = {"holder": "later", "serves": {"shared.asr": 0}, "calls": {}, "zone": "west"}
    async with open_bus(Settings(nats=nats_server)) as bus, await nats.connect(nats_server) as client:
        await client.publish("livesub_call.leases", json.dumps(lease).encode())
        assert await bus.has_handler("asr")
