"""Edits of `[[sessions]]` between restarts."""

import asyncio
import contextlib

import pytest

from tests.support.audio_files import encode_wav
from tests.support.commit_logs import wait_for_condition
from tests.support.scripted import synthesize_speech
from tests.support.server import get_status, get_transcript_text, run_server, wait_until


@pytest.fixture
async def origin_url():
    """A stream that says the sentence in its path, and stays open."""

    async def serve_stream(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            sentence = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().strip("/").replace("_", " ")
            header = bytearray(encode_wav(b"").read())
            header[4:8] = header[40:44] = b"\xff" * 4
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + header + synthesize_speech(f"<1000> {sentence} <4000>"))
            await reader.read()

    async with await asyncio.start_server(serve_stream, "127.0.0.1", 0) as origin:
        yield f"http://127.0.0.1:{origin.sockets[0].getsockname()[1]}"


async def wait_for_text(http, expected, lang="de", session_id="talk"):
    async def has_text():
        return await get_transcript_text(http, session_id, lang) == expected

    await wait_until(has_text)


async def test_edits_apply_and_the_text_and_the_operators_changes_stay(nats_url, origin_url, tmp_path):
    (blocklist := tmp_path / "blocked.txt").write_text("darn")
    entry = {"id": "talk", "feed": f"{origin_url}/The_darn_door.", "to": "de,fr,pt", "blocklist": str(blocklist)}
    async with run_server(nats=nats_url, sessions=[entry]) as http:
        await wait_for_text(http, "THE **** DOOR.")
        await http.put("/v1/sessions/talk/languages/es")
        await http.post("/v1/sessions/talk/languages/pt/mute")
    blocklist.write_text("heck")
    outputs = {"record": {"kind": "file", "lang": "de", "path": str(record := tmp_path / "talk.srt")}}
    entry |= {"feed": f"{origin_url}/Oh_heck_darn.", "to": "de,it,pt", "latency": "sentence", "outputs": outputs}
    async with run_server(nats=nats_url, sessions=[entry]) as http:
        await wait_for_text(http, "THE **** DOOR. OH **** DARN.")
        await wait_for_text(http, "OH **** DARN.", "it")
        await wait_for_condition(lambda: record.exists() and "DARN" in record.read_text())
        languages = (await get_status(http))["languages"]
        assert {lang: status["muted"] for lang, status in languages.items()} == {
            "de": False,
            "pt": True,
            "es": False,
            "it": False,
        }


async def test_session_that_is_no_longer_declared_ends_and_keeps_its_text_when_declared_again(origin_url):
    async def has_ended():
        return (await get_status(http))["state"] == "ended"

    entry = {"id": "talk", "feed": f"{origin_url}/Good_morning."}
    async with run_server(sessions=[entry]) as http:
        await wait_for_text(http, "GOOD MORNING.")
    async with run_server() as http:
        await wait_until(has_ended)
    async with run_server(sessions=[entry]) as http:
        current, earlier = (await http.get("/v1/sessions")).json()
        assert (current["state"], earlier["state"]) == ("running", "ended")
        for status in (current, earlier):
            await wait_for_text(http, "GOOD MORNING.", session_id=status["id"])


async def test_recording_runs_again_only_if_its_entry_changes(nats_url, tmp_path):
    for name, is_realtime, expected_count in [
        ("One", False, 1),
        ("One", False, 1),
        ("Two", True, 2),
        ("Six", False, 3),
    ]:
        (path := tmp_path / f"{name}.wav").write_bytes(encode_wav(synthesize_speech(f"{name} more. <20000>")).read())
        async with run_server(
            nats=nats_url, sessions=[{"id": "talk", "feed": str(path), "realtime": is_realtime}]
        ) as http:
            await wait_for_text(http, f"{name.upper()} MORE.")
            if not is_realtime:
                await http.get("/v1/sessions/talk/languages/de/events")
            assert len((await http.get("/v1/sessions")).json()) == expected_count
