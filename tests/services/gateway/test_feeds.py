"""Feeds from real ffmpeg senders and HTTP servers on loopback."""

import asyncio
import contextlib
import functools
import logging
import re
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest

from livesub.errors import ForbiddenError, LivesubError, UsageError
from livesub.gateway.feeds import network_feed
from livesub.gateway.feeds.input_source import InputSource
from livesub.gateway.feeds.subprocess_reader import SubprocessReader
from livesub.messages.audio import SAMPLE_RATE
from livesub.messages.pts import PTS_PERIOD_S, PTS_RATE
from livesub.runtime.tasks import cancel_and_wait
from livesub.transport.access_restrictions import AccessRestrictions
from tests.support.commit_logs import wait_for_condition
from tests.support.file_server import run_file_server

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed: run `make tools`")

SECRET = "hunter2hunter2"
LOOPBACK_ONLY = AccessRestrictions(["127.0.0.1"])
# Second n of the test signal is tone n, at 400 + 100 n Hz.
TONES = "aevalsrc='0.3*sin(2*PI*(400+100*floor(t))*t)':s=48000"


def build_ffmpeg_command(duration_s, output, realtime=True, video=False):
    inputs = f"-f lavfi -i {TONES}:d={duration_s}" + f" -f lavfi -i color=s=64x64:d={duration_s}" * video
    return f"ffmpeg -nostdin -v fatal {'-re' * realtime} {inputs} {output}".split()


def encode_tones(duration_s, output):
    return subprocess.check_output(build_ffmpeg_command(duration_s, output, realtime=False))


@functools.cache
def encode_ts_segment():
    return encode_tones(1, "-f mpegts -")


def package_hls(duration_s, options=""):
    encode_tones(duration_s, f"-c:a aac -f hls -hls_time 1 -hls_list_size 0 {options} talk.m3u8")


def write_live_playlist(directory, numbers, media_sequence=None, ended=False):
    media_sequence = numbers[0] if media_sequence is None else media_sequence
    header = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{media_sequence}\n"
    entries = "".join(f"#EXTINF:1,\ntalk{number}.ts\n" for number in numbers)
    (directory / "next").write_text(header + entries + "#EXT-X-ENDLIST\n" * ended)
    (directory / "next").replace(directory / "live.m3u8")


@contextlib.contextmanager
def run_process(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def find_free_port(socket_type=socket.SOCK_DGRAM):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_udp_port_bound(port):
    """Read the kernel's tables directly: `psutil.net_connections` also scans the descriptors of every process."""
    rows = [row for table in Path("/proc/net").glob("udp*") for row in table.read_text().splitlines()[1:]]
    return any(row.split()[1].endswith(f":{port:04X}") for row in rows)


class FakeSession:
    """Records the audio, anchors and error reports of an `InputSource`."""

    def __init__(self):
        self.pcm, self.anchors, self.errors = bytearray(), [], []
        self._tones_cache = 0, []

    @property
    def received_s(self):
        return len(self.pcm) / 2 / SAMPLE_RATE

    async def send_audio(self, pcm):
        self.pcm += pcm

    async def record_timestamp(self, pts):
        self.anchors.append((self.received_s, pts / PTS_RATE))

    @property
    def tones(self):
        """(tone number, feed timestamp of its start) for each tone received."""
        if self._tones_cache[0] != len(self.pcm):
            self._tones_cache = len(self.pcm), self._detect_tones()
        return self._tones_cache[1]

    @property
    def tone_numbers(self):
        return [number for number, _ in self.tones]

    def _detect_tones(self):
        windows = np.frombuffer(bytes(self.pcm[: len(self.pcm) // 320 * 320]), "<i2").reshape(-1, 160)
        spectra = abs(np.fft.rfft(windows))
        numbers = np.where(spectra.max(axis=1) > 400_000, spectra.argmax(axis=1) - 4, -1)
        starts = np.flatnonzero(np.diff(numbers, prepend=-2))
        lengths = np.diff(starts, append=len(numbers))
        return [
            (numbers[start], self._get_feed_timestamp(start / 100 + 0.01) - 0.01)
            for start in starts[lengths > 20]
            if numbers[start] >= 0
        ]

    def _get_feed_timestamp(self, session_s):
        anchor_s, timestamp_s = [anchor for anchor in self.anchors if anchor[0] <= session_s][-1]
        return (timestamp_s + session_s - anchor_s) % PTS_PERIOD_S


@contextlib.asynccontextmanager
async def run_feed(url, **options):
    session = FakeSession()
    source = await InputSource.open_source(url, report_error=session.errors.append, defer_connect=True, **options)
    session.source, session.input_task = source, asyncio.create_task(source.send_input(session))
    try:
        yield session
    finally:
        await cancel_and_wait([session.input_task])
        source.close()
    assert session.input_task.cancelled() or session.input_task.result() is None


async def read_feed_to_end(url, **options):
    async with run_feed(url, **options) as session:
        await session.input_task
    return session


@pytest.fixture
def file_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with run_file_server(tmp_path) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("url", ["srt://127.0.0.1:{}?mode=listener", "udp://127.0.0.1:{}"])
async def test_timestamps_are_preserved_across_wraparound_and_sender_restart(url):
    port = find_free_port()
    async with run_feed(url.format(port), restrictions=LOOPBACK_ONLY) as session:
        for start_s in (PTS_PERIOD_S - 1.5, 100):
            await wait_for_condition(lambda: is_udp_port_bound(port))
            previous_count = len(session.tones)
            output = f"-c:a aac -mpegts_copyts 1 -output_ts_offset {start_s:.6f} -f mpegts"
            command = build_ffmpeg_command(3, f"{output} {url[:3]}://127.0.0.1:{port}?pkt_size=1316", video=True)
            with run_process(command) as sender:
                await wait_for_condition(lambda: sender.poll() is not None)
            await wait_for_condition(lambda: 2 in session.tone_numbers[previous_count:])  # noqa: B023
            timestamps = dict(session.tones[previous_count:])
            expected = [(start_s + number) % PTS_PERIOD_S for number in (1, 2)]
            assert [timestamps[1], timestamps[2]] == pytest.approx(expected, abs=0.04)
            if not previous_count:
                await wait_for_condition(lambda: session.received_s > 5)
                assert not any(session.pcm[-2 * SAMPLE_RATE :])
                assert session.errors[-1]
        assert session.tone_numbers == [0, 1, 2] * 2
        assert "" in session.errors[1:]
    assert not is_udp_port_bound(port)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "output", "socket_type"),
    [
        (
            f"srt://127.0.0.1:{{}}?passphrase={SECRET}&connect_timeout=300",
            f"-f mpegts srt://127.0.0.1:{{}}?mode=listener&passphrase={SECRET}",
            socket.SOCK_DGRAM,
        ),
        (
            f"rtmp://127.0.0.1:{{}}/live/{SECRET}",
            f"-c:a aac -f flv -listen 1 rtmp://127.0.0.1:{{}}/live/{SECRET}",
            socket.SOCK_STREAM,
        ),
        ("tcp://127.0.0.1:{}", "-f mpegts tcp://127.0.0.1:{}?listen=1", socket.SOCK_STREAM),
    ],
    ids=["srt", "rtmp", "tcp"],
)
async def test_connection_is_retried_until_sender_starts(url, output, socket_type):
    port = find_free_port(socket_type)
    async with run_feed(url.format(port)) as session:
        await wait_for_condition(lambda: session.errors)
        with run_process(build_ffmpeg_command(30, output.format(port))):
            await wait_for_condition(lambda: 1 in session.tone_numbers)
    assert session.source.live
    assert re.search("refused; trying again|does not respond; trying again", session.errors[0])
    assert "" in session.errors
    assert SECRET not in session.source.name + "".join(session.errors)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["-c:a pcm_mulaw -ar 8000 -f rtp -sdp_file /dev/null", "-c:a aac -f rtp_mpegts"])
async def test_rtp_feed_is_decoded(output):
    port = find_free_port()
    async with run_feed(f"rtp://127.0.0.1:{port}") as session:
        await wait_for_condition(lambda: is_udp_port_bound(port))
        with run_process(build_ffmpeg_command(30, f"{output} rtp://127.0.0.1:{port}")):
            await wait_for_condition(lambda: len(session.tones) > 1)
    assert set(np.diff(session.tone_numbers)) == {1}
    assert not is_udp_port_bound(port)


@pytest.mark.slow
async def test_rtsp_feed_is_decoded():
    """A minimal RTSP server handles the requests, and forwards ffmpeg's RTP packets."""
    sdp = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=audio 0 RTP/AVP 0\r\na=control:audio\r\n"
    clients = []

    class InterleavingProtocol(asyncio.DatagramProtocol):
        def datagram_received(self, data, _):
            for client in clients:
                client.write(b"$\0" + len(data).to_bytes(2) + data)

    async def handle_requests(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while request := (await reader.readuntil(b"\r\n\r\n")).decode(errors="replace"):
                body = sdp * request.startswith("DESCRIBE")
                head = f"RTSP/1.0 200 OK\r\n{re.search('CSeq: [0-9]+', request)[0]}\r\nSession: 1\r\n"
                head += f"Transport: RTP/AVP/TCP;interleaved=0-1\r\nContent-Length: {len(body)}\r\n\r\n"
                writer.write((head + body).encode())
                clients.extend([writer] * request.startswith("PLAY"))

    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(InterleavingProtocol, ("127.0.0.1", 0))
    rtp_port = transport.get_extra_info("sockname")[1]
    rtp_url = f"rtp://127.0.0.1:{rtp_port}?rtcpport={rtp_port}"
    with contextlib.closing(transport):
        async with (
            await asyncio.start_server(handle_requests, "127.0.0.1", 0) as server,
            run_feed(f"rtsp://127.0.0.1:{server.sockets[0].getsockname()[1]}/talk") as session,
        ):
            await wait_for_condition(lambda: clients)
            output = f"-c:a pcm_mulaw -ar 8000 -f rtp -rtpflags skip_rtcp -sdp_file /dev/null {rtp_url}"
            with run_process(build_ffmpeg_command(30, output)):
                await wait_for_condition(lambda: 1 in session.tone_numbers)
    assert session.tone_numbers[:2] == [0, 1]


@pytest.mark.slow
async def test_wrong_passphrase_is_reported_without_its_value():
    port = find_free_port()
    with run_process(
        build_ffmpeg_command(30, f"-f mpegts srt://127.0.0.1:{port}?mode=listener&passphrase=not{SECRET}")
    ):
        await wait_for_condition(lambda: is_udp_port_bound(port))
        with pytest.raises(LivesubError, match="passphrase is wrong") as error:
            await InputSource.open_source(f"srt://127.0.0.1:{port}?passphrase={SECRET}")
    assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.slow
async def test_feed_without_data_times_out_and_releases_its_port(monkeypatch):
    monkeypatch.setattr(network_feed, "READ_TIMEOUT_S", 0.5)
    port = find_free_port()
    with pytest.raises(LivesubError, match="timed out"):
        await InputSource.open_source(f"udp://127.0.0.1:{port}?localaddr=127.0.0.1")
    assert not is_udp_port_bound(port)


@pytest.mark.slow
async def test_cancelling_a_listener_terminates_its_child_process():
    port, previous_children = find_free_port(), set(psutil.Process().children(recursive=True))
    open_task = asyncio.create_task(InputSource.open_source(f"srt://127.0.0.1:{port}?mode=listener"))
    await wait_for_condition(lambda: is_udp_port_bound(port))
    await cancel_and_wait([open_task])
    assert set(psutil.Process().children(recursive=True)) <= previous_children
    assert not is_udp_port_bound(port)


@pytest.mark.slow
async def test_child_process_exits_when_its_parent_is_killed():
    port = find_free_port()
    url = f"srt://127.0.0.1:{port}?mode=listener"
    script = (
        f"from {SubprocessReader.__module__} import {SubprocessReader.__name__} as R; R({url!r}, '', 1, True).read(1)"
    )
    with run_process([sys.executable, "-c", script]):
        await wait_for_condition(lambda: is_udp_port_bound(port))
    await wait_for_condition(lambda: not is_udp_port_bound(port))


async def test_missing_ffmpeg_error_explains_installation(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="apt install ffmpeg"):
        await InputSource.open_source(f"srt://127.0.0.1:{find_free_port()}", defer_connect=True)


@pytest.mark.slow
async def test_standard_input_preserves_timestamps_and_ends(monkeypatch):
    command = build_ffmpeg_command(3, "-mpegts_copyts 1 -output_ts_offset 500 -f mpegts -", realtime=False)
    with run_process(command, stdout=subprocess.PIPE) as sender:
        monkeypatch.setattr(sys, "stdin", sender.stdout)
        session = await read_feed_to_end("-")
    assert session.tones[1] == (1, pytest.approx(501, abs=0.04))


@pytest.mark.slow
async def test_mp4_with_trailing_index_is_read_over_http(file_server):
    encode_tones(12, "-b:a 256k talk.mp4")
    session = await read_feed_to_end(f"{file_server.url}/talk.mp4", restrictions=LOOPBACK_ONLY)
    assert (session.source.live, session.tone_numbers) == (False, list(range(12)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["", "-hls_segment_type fmp4", "-hls_flags single_file", "-hls_enc 1 -hls_enc_key 0123456789abcdef"]
)
async def test_recorded_hls_is_read_without_discontinuities(file_server, options):
    package_hls(4, options)
    session = await read_feed_to_end(f"{file_server.url}/talk.m3u8", restrictions=LOOPBACK_ONLY)
    assert (session.source.live, session.tone_numbers, len(session.anchors)) == (False, [0, 1, 2, 3], 1)


@pytest.mark.slow
async def test_hls_renditions_are_tracks_and_packed_audio_uses_its_id3_timestamp(file_server, tmp_path):
    payload = b"com.apple.streaming.transportStreamTimestamp\0" + (700 * PTS_RATE).to_bytes(8)
    id3_frame = b"PRIV" + len(payload).to_bytes(4) + b"\0\0" + payload
    id3_tag = b"ID3\4\0\0" + len(id3_frame).to_bytes(4) + id3_frame
    (tmp_path / "de.aac").write_bytes(id3_tag + encode_tones(2, "-f adts -"))
    (tmp_path / "de.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nde.aac\n#EXT-X-ENDLIST\n")
    audio = "".join(f'#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="{lang}",URI="{lang}.m3u8"\n' for lang in ("en", "de"))
    (tmp_path / "all.m3u8").write_text(f'#EXTM3U\n{audio}#EXT-X-STREAM-INF:BANDWIDTH=1,AUDIO="a"\nvideo.m3u8\n')
    session = await read_feed_to_end(f"{file_server.url}/all.m3u8", track=2)
    assert session.tones[1] == (1, pytest.approx(701, abs=0.04))
    with pytest.raises(UsageError, match=r"no audio track 3: it has 1 \(en\), 2 \(de\)"):
        await InputSource.open_source(f"{file_server.url}/all.m3u8", track=3)


@pytest.mark.slow
async def test_live_hls_repeats_no_audio_after_outage_stale_playlist_and_restart(file_server, tmp_path):
    package_hls(9)
    write_live_playlist(tmp_path, [0, 1])
    asyncio.get_running_loop().call_later(0.5, write_live_playlist, tmp_path, [0, 1, 2, 3])
    async with run_feed(f"{file_server.url}/live.m3u8", restrictions=LOOPBACK_ONLY) as session:
        await wait_for_condition(lambda: 3 in session.tone_numbers)
        first_number = session.tone_numbers[0]
        file_server.is_down = True
        await wait_for_condition(lambda: any("503" in error for error in session.errors))
        write_live_playlist(tmp_path, [2, 3, 4, 5])
        file_server.is_down = False
        await wait_for_condition(lambda: 5 in session.tone_numbers)
        write_live_playlist(tmp_path, [3, 4])
        await wait_for_condition(lambda: file_server.requests.count("/talk4.ts") == 2)
        write_live_playlist(tmp_path, [6, 7], media_sequence=0)
        await wait_for_condition(lambda: 7 in session.tone_numbers)
        write_live_playlist(tmp_path, [6, 7, 8], media_sequence=0, ended=True)
        await session.input_task
    assert session.source.live
    assert session.tone_numbers == list(range(first_number, 9))
    offsets_s = [timestamp_s - number for number, timestamp_s in session.tones]
    assert np.median(offsets_s) == pytest.approx(1.4, abs=0.04)


async def test_errors_and_logs_omit_url_secrets(file_server, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(LivesubError) as error:
        await InputSource.open_source(f"http://user:{SECRET}@{file_server.host}/{SECRET}?key={SECRET}")
    assert str(error.value) == f"cannot read {file_server.url}: the server answered 404 Not Found"
    assert SECRET not in "".join(traceback.format_exception(error.value)) + caplog.text
    with pytest.raises(UsageError, match=r"^cannot read nonsense://\.\.\.: use a path or http"):
        await InputSource.open_source("nonsense://user:pass/word@host/key")


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{other}/talk.m3u8\n",
        "#EXTM3U\n#EXTINF:1,\n{other}/talk0.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXTINF:1,\nfile://{directory}/talk0.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXTINF:1,\nmoved\n#EXT-X-ENDLIST\n",
        '#EXTM3U\n#EXT-X-KEY:METHOD=AES-128,URI="{other}/key"\n#EXTINF:1,\ntalk0.ts\n#EXT-X-ENDLIST\n',
        '#EXTM3U\n#EXT-X-MAP:URI="{other}/talk0.ts"\n#EXTINF:1,\ntalk0.ts\n#EXT-X-ENDLIST\n',
        "ffconcat version 1.0\nfile talk0.ts\n",
        "v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n",
    ],
)
async def test_content_of_a_restricted_feed_cannot_reference_forbidden_resources(file_server, tmp_path, content):
    (tmp_path / "talk0.ts").write_bytes(encode_ts_segment())
    with run_file_server(tmp_path) as other:
        file_server.redirects["/moved"] = f"{other.url}/talk0.ts"
        (tmp_path / "feed").write_text(content.format(other=other.url, directory=tmp_path, port=find_free_port()))
        error_type, message = (ForbiddenError, None) if content.startswith("#") else (LivesubError, "cannot read")
        with pytest.raises(error_type, match=message):
            await read_feed_to_end(f"{file_server.url}/feed", restrictions=AccessRestrictions([file_server.host]))
        assert not other.requests


@pytest.mark.parametrize(
    "url",
    [
        "{directory}/talk.srt",
        "file://{directory}/talk.srt",
        "-",
        "concat:talk.srt",
        "http://{other}/talk.ts",
        "http://{host}/moved",
        "tcp://{other}",
        "tcp://{host}?local_port=1",
        "udp://{host}?localport={port}",
        "srt://{host}?adapter=127.0.0.1",
        "rtmp://{host}#@{other}/live",
        "rtmp://{other}\\@{host}/live",
        "rtmp://{host}/live socks={other}",
        "rtsp://{host}/talk",
        "rtp://{host}",
    ],
)
async def test_forbidden_url_of_a_restricted_feed_is_rejected_on_open(file_server, tmp_path, url):
    (tmp_path / "talk.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    with run_file_server(tmp_path) as other:
        file_server.redirects["/moved"] = f"{other.url}/talk.ts"
        url = url.format(directory=tmp_path, host=file_server.host, other=other.host, port=other.server_port)
        with pytest.raises(ForbiddenError):
            await InputSource.open_source(url, restrictions=AccessRestrictions([file_server.host]), defer_connect=True)
        assert not other.requests
