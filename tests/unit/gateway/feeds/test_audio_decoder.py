import io
import sys
import threading
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from livesub.errors import LivesubError, UsageError
from livesub.gateway.feeds.audio_decoder import AudioDecoder
from livesub.messages.audio import BYTES_PER_MS, SAMPLE_RATE

TONE_RMS = 0.3 / np.sqrt(2)
DURATIONS_MS = {
    "aeneas/p001.aac": 9009,
    "aeneas/p001.mp4": 8995,
    "aeneas/p001.ogg": 8995,
    "aeneas/p001.webm": 8998,
    "androidx/bbb_1ch_8kHz_aac_lc.m4a": 3000,  # The 24000 samples that its iTunSMPB tag declares.
    "androidx/bear-id3.mp3": 2808,  # Its header has only an estimate.
    "androidx/bear.opus": 2740,
    "androidx/sample.mp4": 1067,
    "androidx/sample_ac3.ts": 288,
    "androidx/sample_float32.wav": 1022,
    "androidx/sample_h264_mpeg_audio.ts": 100,
    "androidx/sample_nb.amr": 4360,
    "androidx/sample_rf64.wav": 349,
    "androidx/sample_wav_format_extensible.wav": 512,
    "androidx/sine_24le.wav": 1000,
    "blender/big-buck-bunny_trailer-short.vp8.webm": 7143,
    "blender/matroska-test-w1-test5-short.mkv": 2005,  # Truncated: its header declares more.
    "derived/speech-5.1-centre-24bit.wav": 4000,
    "derived/speech-8k-mulaw.wav": 9800,
    "derived/speech.m4a": 9800,
    "derived/video-speech.ts": 12064,
    "derived/video-two-audio-tracks.mp4": 12000,
    "flac/6-channels-5.1.flac": 8100,
}


def generate_tone(duration_s=1.0, hz=440, rate=SAMPLE_RATE):
    return 0.3 * np.sin(2 * np.pi * hz * np.arange(round(duration_s * rate)) / rate)


def create_frame(channels, layout="mono", rate=SAMPLE_RATE, start_s=0):
    packed = np.stack(channels, axis=1).astype(np.float32).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(start_s * rate)
    return frame


def encode_frames(frames, container="wav", codec="pcm_f32le"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=frames[0].sample_rate, layout=frames[0].layout.name)
        for frame in [*frames, None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def encode_transport_stream(duration_s=1, start_s=0):
    return encode_frames([create_frame([generate_tone(duration_s)], start_s=start_s)], "mpegts", "aac")


def decode_samples(source, **options):
    with AudioDecoder(io.BytesIO(source) if isinstance(source, bytes) else str(source), **options) as decoder:
        return np.frombuffer(b"".join(decoder), "<i2") / 32768


def get_duration_s(samples):
    return len(samples) / SAMPLE_RATE


def measure_level(samples, hz=440):
    """Return the RMS level at `hz`."""
    phasor = np.exp(2j * np.pi * hz * np.arange(len(samples)) / SAMPLE_RATE)
    return np.sqrt(2) * abs(samples @ phasor) / len(samples)


@pytest.mark.parametrize(("name", "expected_ms"), DURATIONS_MS.items())
def test_real_files_decode_to_their_expected_duration(data, name, expected_ms):
    with AudioDecoder(str(data / "media" / name)) as decoder:
        assert not decoder.live
        assert sum(map(len, decoder)) / BYTES_PER_MS == pytest.approx(expected_ms, abs=70)


def test_declared_but_empty_track_is_rejected(data):
    with pytest.raises(LivesubError, match=r"test-no-audio-segment\.ts: its audio track is empty"):
        AudioDecoder(str(data / "media/muxjs/test-no-audio-segment.ts"))


def test_demo_clip_is_decoded(clip):
    assert 20 <= get_duration_s(decode_samples(clip)) <= 30


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"not media " * 100, "known media format"),
        (b"1\n00:00:01,000 --> 00:00:02,000\nHello\n\n", "no audio track"),
    ],
)
def test_error_names_unusable_file_and_cause(tmp_path, content, cause):
    path = tmp_path / "talk.bin"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(LivesubError, match=rf"talk\.bin: .*{cause}"):
        AudioDecoder(str(path))


def test_directory_is_rejected(tmp_path):
    with pytest.raises(LivesubError, match="is a directory"):
        AudioDecoder(str(tmp_path))


@pytest.mark.parametrize("name", ["12:30 talk.wav", "concat:a.wav", "100%d.wav"])
def test_path_is_never_interpreted_as_protocol_or_pattern(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(encode_frames([create_frame([generate_tone()])]))
    assert get_duration_s(decode_samples(name)) == get_duration_s(decode_samples((tmp_path / name).as_uri())) == 1


def test_standard_input_is_decoded(tmp_path, monkeypatch):
    (tmp_path / "in").write_bytes(encode_frames([create_frame([generate_tone()])]))
    with (tmp_path / "in").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        with AudioDecoder("-") as decoder:
            assert (decoder.live, decoder.duration_ms, sum(map(len, decoder))) == (False, 1000, 1000 * BYTES_PER_MS)


def test_playlist_in_bytes_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.wav").write_bytes(encode_frames([create_frame([generate_tone()])]))
    with pytest.raises(LivesubError, match="cannot read the media"):
        decode_samples(b"ffconcat version 1.0\nfile other.wav\n")


def test_16_khz_mono_audio_is_unchanged():
    samples = np.rint(generate_tone() * 32768) / 32768
    assert np.array_equal(decode_samples(encode_frames([create_frame([samples])])), samples)


def test_non_finite_and_out_of_range_samples_are_sanitized():
    samples = np.tile([np.nan, np.inf, 3.0, -3.0], 1000)
    assert list(decode_samples(encode_frames([create_frame([samples])]))[:4]) == [0, 0, 32767 / 32768, -1]


@pytest.mark.parametrize(
    ("layout", "gains"),
    [
        ("stereo", [1, 1]),
        ("stereo", [0, 1]),
        ("stereo", [1, -1]),
        ("stereo", [-0.8, 1]),
        ("5.1", [0, 0, 1, 0, 0, 0]),
        ("7.1", [0, 0, 1, 0, 0, 0, 0, 0]),
    ],
)
def test_downmix_preserves_level(layout, gains):
    speech = np.concatenate([np.zeros(24000), generate_tone(rate=48000)])
    samples = decode_samples(encode_frames([create_frame([gain * speech for gain in gains], layout, 48000)]))
    assert get_duration_s(samples) == 1.5
    assert measure_level(samples[8000:]) == pytest.approx(TONE_RMS, rel=0.1)


def test_downmix_preserves_different_signals_in_each_channel():
    samples = decode_samples(encode_frames([create_frame([generate_tone(), 0.3 * generate_tone(hz=700)], "stereo")]))
    assert measure_level(samples) > TONE_RMS / 2
    assert measure_level(samples, 700) > 0.3 * TONE_RMS / 2


def test_default_track_is_selected():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        tracks = {hz: output.add_stream("pcm_s16le", rate=SAMPLE_RATE, layout="mono") for hz in (700, 440)}
        tracks[440].disposition = av.stream.Disposition.default
        for hz, track in tracks.items():
            output.mux(track.encode(create_frame([generate_tone(hz=hz)])))
    assert measure_level(decode_samples(file.getvalue())) == pytest.approx(TONE_RMS, rel=0.01)


def test_gap_becomes_silence_in_constant_memory():
    content = encode_frames([create_frame([generate_tone()], start_s=start_s) for start_s in (0, 500)], "matroska")
    tracemalloc.start()
    try:
        with AudioDecoder(io.BytesIO(content)) as decoder:
            size = sum(map(len, decoder))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 501_000 * BYTES_PER_MS
    assert peak < size / 8


def test_audio_after_a_gap_retains_its_timestamp():
    samples = decode_samples(
        encode_frames([create_frame([generate_tone()], start_s=start_s) for start_s in (7, 10)], "matroska")
    )
    levels = [measure_level(second) for second in samples.reshape(-1, SAMPLE_RATE)]
    assert levels == pytest.approx([TONE_RMS, 0, 0, TONE_RMS], abs=0.001)


@pytest.mark.parametrize("second_start_s", [90, 5000])
def test_timestamp_jump_is_a_discontinuity(second_start_s):
    samples = decode_samples(encode_transport_stream(start_s=100) + encode_transport_stream(start_s=second_start_s))
    assert get_duration_s(samples) == pytest.approx(2, abs=0.25)


@pytest.mark.parametrize("container", ["adts", "mpegts"])
def test_format_may_change_mid_stream(container):
    first = encode_frames([create_frame([generate_tone()], start_s=1)], container, "aac")
    second = encode_frames(
        [create_frame([generate_tone(hz=700, rate=48000)] * 2, "stereo", 48000, start_s=2)], container, "aac"
    )
    samples = decode_samples(first + second)
    assert get_duration_s(samples) == pytest.approx(2, abs=0.15)
    assert measure_level(samples[4000:12000]) == pytest.approx(TONE_RMS, rel=0.1)
    assert measure_level(samples[-12000:-4000], 700) == pytest.approx(TONE_RMS, rel=0.1)


def test_corrupt_data_is_skipped_and_duration_is_preserved():
    content = bytearray(encode_transport_stream(10))
    duration_s = get_duration_s(decode_samples(bytes(content)))
    middle = len(content) // 2
    content[middle : middle + 4000] = np.random.default_rng(0).bytes(4000)
    samples = decode_samples(bytes(content))
    assert get_duration_s(samples) == pytest.approx(duration_s, abs=0.07)
    assert measure_level(samples[-SAMPLE_RATE:-4000]) == pytest.approx(TONE_RMS, rel=0.1)


def test_track_and_channel_can_be_selected():
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        tracks = [output.add_stream("aac", rate=SAMPLE_RATE, layout=layout) for layout in ("mono", "stereo")]
        tracks[1].metadata["language"] = "deu"
        frames = [
            create_frame([generate_tone()]),
            create_frame([generate_tone(hz=700), generate_tone(hz=900)], "stereo"),
        ]
        for track, frame in zip(tracks, frames, strict=True):
            output.mux([*track.encode(frame), *track.encode(None)])
    samples = decode_samples(file.getvalue(), track=2, channel=2)
    assert [measure_level(samples, hz) for hz in (440, 700, 900)] == pytest.approx([0, 0, TONE_RMS], abs=0.03)
    with pytest.raises(UsageError, match=r"no audio track 3: it has 1 \(aac mono\), 2 \(deu aac stereo\)$"):
        decode_samples(file.getvalue(), track=3)
    with pytest.raises(UsageError, match=r"no channel 3: its track has 1 \(FL\), 2 \(FR\)$"):
        decode_samples(file.getvalue(), track=2, channel=3)


def test_close_during_a_read_ends_iteration():
    opened, reading, resume = threading.Event(), threading.Event(), threading.Event()

    class BlockingBytesIO(io.BytesIO):
        def read(self, size):
            if opened.is_set():
                reading.set()
                resume.wait()
            return super().read(size)

    decoder = AudioDecoder(BlockingBytesIO(encode_frames([create_frame([generate_tone(60)])])))
    opened.set()
    chunks = []
    reader = threading.Thread(target=chunks.extend, args=[decoder])
    reader.start()
    reading.wait()
    decoder.close()
    resume.set()
    reader.join()
    assert 0 < sum(map(len, chunks)) < 60_000 * BYTES_PER_MS
    assert decoder.read_chunk() is None


@pytest.mark.parametrize("use_path", [False, True])
def test_non_utf8_metadata_is_accepted_and_omitted_from_errors(tmp_path, use_path):
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        track = output.add_stream("pcm_s16le", rate=SAMPLE_RATE, layout="mono")
        output.metadata["title"] = track.metadata["title"] = "Cafe!"
        track.metadata["language"] = "qqq"
        output.mux(track.encode(create_frame([generate_tone()])))
    source = file.getvalue().replace(b"Cafe!", b"Caf\xe9\xff").replace(b"qqq", b"d\xe9u")
    if use_path:
        (tmp_path / "talk.mka").write_bytes(source)
        source = tmp_path / "talk.mka"
    assert get_duration_s(decode_samples(source)) == 1
    with pytest.raises(UsageError, match=r"it has 1 \(du pcm_s16le "):
        decode_samples(source, track=2)
