"""Recordings whose audio stream changes, or is damaged."""

import io
import itertools

import av
import numpy as np
import pytest

from livesub.errors import LivesubError
from livesub.gateway.feeds.audio_decoder import AudioDecoder
from livesub.gateway.feeds.input_source import InputSource


class Pipe(io.RawIOBase):
    def __init__(self, content):
        self._file = io.BytesIO(content)

    def read(self, size):
        return self._file.read(min(size, 3000))


def encode_noise(format_name, codec, layout="mono", start_s=0, **options):
    file, rng = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", format_name, container_options=options) as container:
        track = container.add_stream(codec, rate=48000, layout=layout)
        for second in range(start_s, start_s + 8):
            frame = av.AudioFrame.from_ndarray(rng.integers(-9000, 9000, (1, 48000), np.int16), layout="mono")
            frame.sample_rate, frame.pts = 48000, 48000 * second
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("source_kind", ["path", "file", "pipe"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("mpegts", "aac"), {"codec": "aac", "mpegts_start_pid": "300"}),
        (("mpegts", "aac"), {"codec": "mp2", "mpegts_start_pid": "300"}),
        (
            ("mpegts", "mp2"),
            {"codec": "mp2", "mpegts_start_pid": "300", "mpegts_service_id": "7", "mpegts_pmt_start_pid": "99"},
        ),
        (("ogg", "libopus"), {"codec": "libopus", "layout": "stereo"}),
        (("ogg", "libopus"), {"codec": "flac"}),
    ],
)
def test_all_audio_is_decoded_when_its_stream_changes(first, second, source_kind, tmp_path):
    (path := tmp_path / "media").write_bytes(
        content := encode_noise(*first) + encode_noise(first[0], start_s=8, **second)
    )
    with AudioDecoder({"path": str(path), "file": io.BytesIO(content), "pipe": Pipe(content)}[source_kind]) as decoder:
        assert sum(chunk.duration_s for chunk in iter(decoder.read_chunk, None)) == pytest.approx(16, abs=0.2)


class CountingSink:
    byte_count = 0

    async def send_audio(self, pcm):
        self.byte_count += len(pcm)

    async def record_timestamp(self, pts):
        pass


@pytest.mark.parametrize(
    ("format_name", "codec", "is_truncated"),
    [
        *itertools.product(["flac"], ["flac"], [True, False]),
        ("matroska", "flac", True),
        ("mp3", "mp3", True),
        ("wav", "pcm_s16le", True),
        ("ogg", "flac", False),
    ],
)
async def test_lost_times_are_reported_after_the_remaining_audio(format_name, codec, is_truncated, tmp_path):
    content = encode_noise(format_name, codec)
    quarter = len(content) // 4
    (path := tmp_path / "media").write_bytes(
        content[: 2 * quarter] + (b"" if is_truncated else bytes(quarter) + content[3 * quarter :])
    )
    source, sink = await InputSource.open_source(str(path)), CountingSink()
    with pytest.raises(
        LivesubError, match=rf"damaged or truncated: [34]\.\d s to {'8' if is_truncated else '[5-7]'}\.\d s"
    ):
        await source.send_input(sink)
    source.close()
    assert sink.byte_count / 32000 == pytest.approx(4 if is_truncated else 8, abs=0.5)
