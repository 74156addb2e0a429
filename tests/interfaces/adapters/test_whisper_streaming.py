"""whisper_streaming's TCP protocol."""

import asyncio
import contextlib
import itertools
import shutil

import pytest

from livesub.errors import UsageError
from tests.support.audio_files import encode_wav
from tests.support.examples import run_example
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container, synthesize_speech
from tests.support.server import run_server, wait_until
from tests.support.whisper_streaming_client import (
    connect_tcp,
    extract_text,
    parse_lines,
    translate_via_whisper_streaming,
)

SPEECH = "The ferry leaves at six. <1280> Please do not be late."
GERMAN = "THE FERRY LEAVES AT SIX. PLEASE DO NOT BE LATE."


async def test_tcp_port_is_disabled_by_default_and_requires_target_language():
    async with run_server() as http:
        assert not http.server.tcp_address
    with pytest.raises(UsageError, match="needs a target language"):
        async with run_server(tcp_port=0, to=""):
            pass


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("ffmpeg") and shutil.which("nc")), reason="ffmpeg or nc is missing: run `make tools`"
)
async def test_example_prints_translation(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_wav(synthesize_speech(SPEECH)).read())
    async with run_server(tcp_port=0, to="de,en") as http:
        output = await run_example("whisper_streaming.sh", http.server.tcp_address, path)
    assert extract_text(output.encode()) == GERMAN


async def test_lines_stream_during_input_and_half_close_flushes_remainder():
    pcm = synthesize_speech(SPEECH) + b"\0"
    async with run_server(tcp_port=0) as http:
        reader, writer = await connect_tcp(http.server)
        with contextlib.closing(writer):
            for offset in range(0, len(pcm), 4001):  # An odd size splits samples.
                writer.write(pcm[offset : offset + 4001])
                await asyncio.sleep(0.001)
            output = await reader.readline()
            writer.write_eof()
            output += await reader.read()
    assert extract_text(output) == GERMAN
    times = [ms for start, end, _ in parse_lines(output) for ms in (start, end)]
    assert all(before <= after for before, after in itertools.pairwise(times))


async def test_newline_in_text_cannot_inject_line():
    class LineInjectingDraftGenerator(ScriptedDraftGenerator):
        def translate_words(self, request):
            return [(" A\n0 0 B\x1b", 0)]

    container = create_scripted_container(draft_generator=LineInjectingDraftGenerator(), tcp_port=0, latency="sentence")
    async with run_server(container) as http:
        assert await translate_via_whisper_streaming(http.server, synthesize_speech("Hello.")) == "A 0 0 B"


async def test_connection_over_limit_is_closed_and_disconnect_releases_capacity(caplog):
    async with run_server(tcp_port=0, max_sessions=1) as http:
        assert await translate_via_whisper_streaming(http.server, b"") == ""
        assert not (await http.get("/v1/sessions")).json()
        reader, writer = await connect_tcp(http.server)
        writer.write(synthesize_speech(SPEECH))
        await reader.readline()
        assert await translate_via_whisper_streaming(http.server, bytes(2)) == ""
        assert "limit of 1 sessions" in caplog.text
        writer.transport.abort()
        await wait_until(lambda: has_capacity(http.server, caplog))
        assert await translate_via_whisper_streaming(http.server, synthesize_speech(SPEECH)) == GERMAN


async def has_capacity(server, caplog):
    caplog.clear()
    await translate_via_whisper_streaming(server, bytes(2))
    return "limit" not in caplog.text


async def test_server_shutdown_closes_connections(no_task_left):
    async with run_server(tcp_port=0) as http:
        reader, writer = await connect_tcp(http.server)
        writer.write(synthesize_speech(SPEECH))
        await reader.readline()
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        await asyncio.wait_for(reader.read(), 30)
