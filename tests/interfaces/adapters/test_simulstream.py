"""simulstream's WebSocket, HTTP and processor adapters, tested with the simulstream package where possible."""

import asyncio
import json
import re
import sys
from asyncio.subprocess import PIPE
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed

from livesub import simulstream_processor
from livesub.errors import LivesubError
from livesub.gateway.adapters import simulstream_http
from livesub.gateway.adapters.resampling import Resampler
from livesub.gateway.adapters.simulstream_session import convert_to_pcm
from livesub.messages.audio import decode_pcm
from tests.support.audio_files import encode_wav
from tests.support.examples import EXAMPLES, run_example
from tests.support.processes import find_free_port
from tests.support.scripted import ScriptedRecogniser, create_scripted_container, synthesize_speech
from tests.support.server import run_server, wait_until
from tests.support.simulstream_client import (
    connect_websocket,
    encode_waveform,
    stream_audio,
    translate_via_simulstream,
    translate_via_simulstream_http,
)

CONFIG = EXAMPLES / "simulstream_processor.yaml"
SENTENCES = ["Good morning to you all, dear friends.", "Today we talk about the weather in spring."]
PCM, GERMAN = synthesize_speech(" <900> ".join(SENTENCES) + " <300>"), " ".join(SENTENCES).upper()


class SimulstreamRunner:
    """Runs simulstream's programs in a directory that contains a recording and its references."""

    def __init__(self, directory):
        self.directory, self.log = directory, directory / "metrics.jsonl"
        (directory / "talk.wav").write_bytes(encode_wav(PCM).read())
        (directory / "wavs.txt").write_text("talk.wav\n")
        (directory / "ref.txt").write_text("\n".join(SENTENCES).upper() + "\n")
        spans = [{"offset": 0, "duration": 2.24}, {"offset": 3.14, "duration": 2.56}]
        (directory / "spans.yaml").write_text(json.dumps([{"wav": "talk.wav", **span} for span in spans]))

    async def start_module(self, command_line, *arguments):
        command = [sys.executable, "-m", *command_line.split(), *arguments]
        return await asyncio.create_subprocess_exec(*command, cwd=self.directory, stdout=PIPE, stderr=PIPE)

    async def run_module(self, command_line, *arguments):
        process = await self.start_module(command_line, *arguments)
        stdout, stderr = await process.communicate()
        assert process.returncode == 0 and b"Traceback" not in stderr, stderr.decode()
        return stdout.decode()

    async def run_client(self, uri):
        await self.run_module(
            f"simulstream.client.wav_reader_client --wav-list-file wavs.txt --tgt-lang de --uri {uri}"
        )

    async def run_inference(self, config):
        (self.directory / "processor.yaml").write_text(config)
        await self.run_module(
            "simulstream.inference --speech-processor-config processor.yaml --wav-list-file wavs.txt "
            "--src-lang en --tgt-lang German --metrics-log-file metrics.jsonl"
        )

    def read_steps(self):
        lines = map(json.loads, self.log.read_text().splitlines())
        return [(line["total_audio_processed"], line["generated_tokens"]) for line in lines if "deleted_tokens" in line]

    def read_logged_text(self):
        return "".join(token for _, tokens in self.read_steps() for token in tokens)


@pytest.fixture
def runner(tmp_path):
    return SimulstreamRunner(tmp_path)


@pytest.mark.slow
async def test_official_scorers_read_metrics_log(runner):
    async with run_server(simulstream_log=runner.log) as http:
        await translate_via_simulstream(http.server, PCM)  # Has no wav_name, so it must not be logged.
        await runner.run_client(f"ws://{http.server.http_address}/simulstream")
    assert runner.read_logged_text() == GERMAN
    assert [processed_s for processed_s, _ in runner.read_steps()[:3]] == [0.85, 1.7, 2.55]
    assert runner.log.stat().st_mode & 0o077 == 0
    latency = await runner.run_module(
        "simulstream.metrics.score_latency --scorer stream_laal --log-file metrics.jsonl -r ref.txt "
        "-a spans.yaml --eval-config",
        CONFIG,
    )
    assert 0 < float(re.search(r"ideal_latency=([\d.]+)", latency)[1]) < 3
    stats = await runner.run_module("simulstream.metrics.stats --log-file metrics.jsonl --eval-config", CONFIG)
    assert re.search(r'"value": 0.0\b(?!\d)', stats)  # The erasure rate is 0.
    report = await runner.run_module(
        "omnisteval.cli longform --speech_segmentation spans.yaml --ref_sentences_file ref.txt --lang de "
        "--word_level --hypothesis_file metrics.jsonl --hypothesis_format simulstream --simulstream_config_file",
        CONFIG,
    )
    assert re.search(r"BLEU\s+100\.0", report), report


@pytest.mark.slow
async def test_inference_gives_same_steps_via_http_processor_and_websocket(runner, nats_server):
    async with run_server(nats=nats_server) as http:
        hostname, port = http.server.http_address.split(":")
        proxy = "simulstream.server.speech_processors.remote.http_proxy_speech_processor.HttpProxySpeechProcessor"
        await runner.run_inference(f"type: {proxy}\nhostname: {hostname}\nport: {port}/simulstream")
        over_http = runner.read_steps()
        runner.log.unlink()
        await runner.run_inference(CONFIG.read_text() + f"nats: {nats_server}")
        async with connect_websocket(http.server) as socket:
            over_websocket = await stream_audio(socket, PCM)
    assert runner.read_logged_text() == GERMAN
    assert runner.read_steps() == over_http
    assert ["".join(tokens) for _, tokens in over_http] == over_websocket


@pytest.mark.parametrize("task_set_name", ["tasks", "bus.tasks"])
def test_processor_raises_background_task_failure(task_set_name, monkeypatch, caplog):
    async def raise_key_error():
        raise KeyError

    async def run_failing_task():
        await asyncio.wait([attrgetter(task_set_name)(services.manager).start_task(raise_key_error())])

    processor_class, config, exit_callbacks = simulstream_processor.LivesubProcessor, SimpleNamespace(to="de"), []
    monkeypatch.setattr(simulstream_processor, "ServiceContainer", lambda _: create_scripted_container())
    monkeypatch.setattr(simulstream_processor, "atexit", SimpleNamespace(register=exit_callbacks.append))
    monkeypatch.setattr(processor_class, "_services_by_config", services_by_config := {})
    processor_class.load_model(config)
    processor, (services,), (stop_services,) = processor_class(config), services_by_config.values(), exit_callbacks
    try:
        assert processor.process_chunk(decode_pcm(PCM)).new_string.startswith("GOOD MORNING")
        services.run_coroutine(run_failing_task())
        with pytest.raises(KeyError):
            processor.process_chunk(decode_pcm(PCM))
        with pytest.raises(KeyError):
            processor.end_of_stream()
        processor.clear()
    finally:
        stop_services()
    assert "raise_key_error failed with KeyError" in caplog.text


@pytest.mark.slow
async def test_official_server_loads_processor_pool(runner, nats_server):
    port = find_free_port()
    server = {"hostname": "127.0.0.1", "port": port, "pool_size": 2, "acquire_timeout": 60}
    server["metrics"] = {"enabled": True, "filename": runner.log.name}
    (runner.directory / "server.yaml").write_text(json.dumps(server))
    (runner.directory / "p.yaml").write_text(CONFIG.read_text() + f"nats: {nats_server}\nspeech_chunk_size: 0.5")
    command_line = "simulstream.server.websocket_server --server-config server.yaml --speech-processor-config p.yaml"
    async with run_server(nats=nats_server):
        process = await runner.start_module(command_line)
        try:
            while b"server listening" not in (log_line := await process.stderr.readline()):
                assert log_line
            await runner.run_client(f"ws://127.0.0.1:{port}")
        finally:
            process.terminate()
            await process.communicate()
    assert runner.read_logged_text() == GERMAN
    assert runner.read_steps()[0][0] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simulstream_websocket.py", "simulstream_http.py"])
async def test_example_prints_translation(runner, name):
    async with run_server() as http:
        assert await run_example(name, http.server.http_address, runner.directory / "talk.wav") == GERMAN + "\n"


async def test_socket_accepts_consecutive_streams_and_resets_sample_rate(no_task_left):
    async with run_server() as http, connect_websocket(http.server) as socket:
        await socket.send('{"sample_rate": 48000}')
        assert await stream_audio(socket, bytes(96 * 1800)) == ["", "", ""]
        assert await stream_audio(socket, b"") == [""]
        for size in (333, len(PCM)):
            replies = await stream_audio(socket, PCM, size)
            assert ("".join(replies), len(replies)) == (GERMAN, len(PCM) // 27200 + 1)


async def test_backpressure_blocks_fast_sender_without_loss():
    class BlockingRecogniser(ScriptedRecogniser):
        unblocked = asyncio.Event()

        async def transcribe_utterance(self, utterance):
            await self.unblocked.wait()
            return await super().transcribe_utterance(utterance)

    pcm = PCM + bytes(16 << 20) + PCM
    async with (
        run_server(recogniser=BlockingRecogniser(), chunk_ms=5000) as http,
        connect_websocket(http.server) as socket,
    ):
        send_task = asyncio.create_task(stream_audio(socket, pcm, 1 << 16))

        async def is_sender_blocked():
            return socket.paused

        await wait_until(is_sender_blocked)
        BlockingRecogniser.unblocked.set()
        replies = await send_task
    assert ("".join(replies), len(replies)) == (f"{GERMAN} {GERMAN}", len(pcm) // 160_000 + 1)


async def wait_for_close(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            await socket.recv()
    return closed.value.rcvd.code, closed.value.rcvd.reason


async def test_invalid_message_closes_only_its_socket():
    cases = [
        (["{"], 4400, "Invalid JSON"),
        (["[1]"], 4400, "object"),
        (['{"sample_rate": 0}'], 4400, "sample rate"),
        (['{"target_lang": "Elvish"}'], 4400, "unknown language"),
        (['{"metrics_metadata": 1}'], 4400, "metrics_metadata"),
        ([PCM, '{"target_lang": "fr"}'], 4409, "cannot change"),
        ([" " * 20_000], 4413, "limit"),
        ([bytes(2**20 + 2)], 4413, "limit"),
    ]
    async with run_server() as http, connect_websocket(http.server) as other_socket:
        await other_socket.send(PCM[:50_000])
        for messages, expected_code, expected_reason in cases:
            async with connect_websocket(http.server) as socket:
                for message in messages:
                    await socket.send(message)
                code, reason = await wait_for_close(socket)
                assert code == expected_code and expected_reason in reason
        assert "".join(await stream_audio(other_socket, PCM[50_000:])) == GERMAN


async def test_socket_over_session_limit_is_closed_with_4503():
    async with run_server(max_sessions=1) as http, connect_websocket(http.server) as second:
        await http.post("/v1/sessions", json={})
        await second.send(PCM)
        assert (await wait_for_close(second))[0] == 4503


async def test_unwritable_log_fails_startup(tmp_path):
    with pytest.raises(LivesubError, match="simulstream_log"):
        async with run_server(simulstream_log=tmp_path / "no" / "log"):
            pass


def send_chunk(http, session_id, encoded):
    return http.post("/simulstream/process_chunk", json={"session_id": session_id, "waveform": encoded})


async def test_invalid_request_is_rejected_and_stream_continues(no_task_left):
    async with run_server() as http:
        replies = [await send_chunk(http, "a", encode_waveform(PCM[:50_000]))]
        for encoded, status in [("A", 400), ("AAAA", 400), ("AADAfw==", 400), (1, 400), ("A" * 2**23, 413)]:
            assert (await send_chunk(http, "a", encoded)).status_code == status
        assert (await http.post("/simulstream/clear", content="{")).status_code == 400
        replies.append(await send_chunk(http, "a", encode_waveform(PCM[50_000:])))
        replies.append(await http.post("/simulstream/end_of_stream", json={"session_id": "a"}))
        assert "".join(reply.json()["new_string"] for reply in replies) == GERMAN
        await send_chunk(http, "left open", encode_waveform(PCM))
        assert await translate_via_simulstream_http(http.server, PCM) == GERMAN


@pytest.mark.slow
async def test_idle_client_is_evicted_and_receives_404(monkeypatch):
    monkeypatch.setattr(simulstream_http, "IDLE_TIMEOUT_S", 2.0)
    async with run_server(max_sessions=1) as http:
        await send_chunk(http, "idle", encode_waveform(PCM))
        assert (await send_chunk(http, "next", "")).status_code == 503

        async def is_admitted():
            return (await send_chunk(http, "next", "")).is_success

        await wait_until(is_admitted)
        assert (await send_chunk(http, "idle", "")).status_code == 404


def test_pcm_round_trips_through_float32():
    pcm = np.arange(-32768, 32768).astype("<i2").tobytes()
    assert convert_to_pcm(decode_pcm(pcm)) == pcm


@given(st.sampled_from([8000, 16000, 24000, 44100]), st.lists(st.integers(0, 8000), max_size=8))
def test_resampling_preserves_tone_for_any_chunking(rate, boundaries):
    def generate_tone(rate):
        return (np.sin(np.arange(rate // 2) * 2 * np.pi * 440 / rate) * 9000).astype("<i2")

    pcm, resampler, boundaries = generate_tone(rate).tobytes(), Resampler(rate), sorted(boundaries)
    chunks = [
        resampler.push_pcm(pcm[start:end]) for start, end in zip([0, *boundaries], [*boundaries, None], strict=True)
    ]
    resampled = np.frombuffer(b"".join(chunks) + resampler.flush_pcm(), "<i2")
    assert len(resampled) == 8000
    assert np.abs(resampled - generate_tone(16000))[50:-50].max() <= (0 if rate == 16000 else 20)
