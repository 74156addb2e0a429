"""The HLS output, against a scripted origin. m3u8 and webvtt-py parse what it publishes."""

import asyncio
import contextlib
import functools
import io
from fractions import Fraction

import av
import httpx2
import m3u8
import pytest
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from livesub.bus import subjects
from livesub.bus.memory import MemoryBus
from livesub.config.plans import HlsOutput
from livesub.errors import ForbiddenError, UsageError
from livesub.messages.pts import PTS_MODULUS
from livesub.outputs.hls import origin_client, playlist_publisher
from livesub.outputs.hls.origin_client import SegmentTimestamps, read_segment_timestamps
from livesub.outputs.hls.playlists import MasterPlaylist, parse_media_playlist, render_media_playlist
from livesub.outputs.hls.rendition import Rendition
from livesub.outputs.hls.timeline import Timeline, TimelineInterval
from livesub.outputs.output_context import OutputContext
from livesub.subtitles.layout import Layout
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Anchor, AudioChunk, Commit, Session

BASE_URL = "http://origin.test/live/"  # Served by a mock transport.
FIRST_PTS = PTS_MODULUS - 135_000

MASTER = """#EXTM3U
#EXT-X-INDEPENDENT-SEGMENTS
#EXT-X-SESSION-KEY:METHOD=SAMPLE-AES,URI="key"
#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="aac",NAME="Floor, URI=x",URI="audio.m3u8"
#EXT-X-MEDIA:TYPE=SUBTITLES,GROUP-ID="own",NAME="German",LANGUAGE="de",URI="own.m3u8"
#EXT-X-STREAM-INF:BANDWIDTH=64000,CODECS="mp4a.40.2"
audio.m3u8
#EXT-X-STREAM-INF:BANDWIDTH=900000,RESOLUTION=640x360,CODECS="avc1.4d401e,mp4a.40.2",AUDIO="aac",SUBTITLES="own",X-OWN=1
hd/video.m3u8?a=1
#EXT-X-I-FRAME-STREAM-INF:BANDWIDTH=9000,URI="frames.m3u8"
"""


def build_playlist(first, count, *, prefix="v", discontinuities=(), ended=False):
    entries = "".join(
        "#EXT-X-DISCONTINUITY\n" * (sequence in discontinuities) + f"#EXTINF:1,\n{prefix}{sequence}.ts\n"
        for sequence in range(first, first + count)
    )
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{first}\n{entries}{'#EXT-X-ENDLIST' * ended}"


@functools.cache
def encode_ts_segment(pts):
    file = io.BytesIO()
    with av.open(file, "w", format="mpegts") as container:
        stream = container.add_stream("mpeg2video", 25, width=16, height=16)
        for packet in [*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode()]:
            packet.time_base, packet.pts, packet.dts = Fraction(1, 90_000), pts, pts
            container.mux(packet)
    return file.getvalue()


def test_master_preserves_origin_entries_and_adds_each_language_to_every_variant():
    master = MasterPlaylist(MASTER, BASE_URL + "master.m3u8")
    assert master.urls[master.reference_index] == BASE_URL + "hd/video.m3u8?a=1"
    assert len(master.urls) == 4
    text = master.render_with_subtitles(["de", "zh"])
    parsed = m3u8.loads(text)
    names = [[media.name for media in variant.media if media.type == "SUBTITLES"] for variant in parsed.playlists]
    assert names == [["German (live)", "Chinese (live)"], ["German", "German (live)", "Chinese (live)"]]
    assert parsed.playlists[0].uri == parsed.media[0].uri == "media-0.m3u8"
    assert parsed.iframe_playlists[0].uri == "media-3.m3u8"
    assert parsed.session_keys[0].uri == BASE_URL + "key"
    assert all(expected in text for expected in ('NAME="Floor, URI=x"', 'AUDIO="aac",SUBTITLES="own",X-OWN=1\n'))


def test_media_playlist_is_self_contained_after_its_window_advances():
    origin_text = """#EXTM3U\r
#EXT-X-VERSION:7
#EXT-X-TARGETDURATION:2
#EXT-X-PLAYLIST-TYPE:EVENT
#EXT-X-SERVER-CONTROL:CAN-BLOCK-RELOAD=YES
#EXT-X-DISCONTINUITY-SEQUENCE:4
#EXT-X-MAP:URI="init.mp4"
#EXT-X-KEY:METHOD=SAMPLE-AES,URI="../key"
#EXTINF:2,
#EXT-X-BYTERANGE:100@50
all.mp4
#EXT-X-PART:DURATION=1,URI="part.mp4"
#EXT-X-CUE-OUT:30
#EXTINF:1.5,
#EXT-X-BYTERANGE:70
all.mp4
#EXT-X-DISCONTINUITY
#EXT-X-KEY:METHOD=NONE
#EXTINF:2,
//ads.test/ad.mp4
"""
    playlist = parse_media_playlist(origin_text, "http://user:secret@origin.test/live/v.m3u8?token=secret")
    del playlist.segments[0]
    text = render_media_playlist(playlist)
    assert not any(word in text for word in ("secret", "PART", "SERVER-CONTROL", "PLAYLIST-TYPE"))
    parsed = m3u8.loads(text)
    first, second = parsed.segments
    assert (parsed.media_sequence, parsed.discontinuity_sequence, parsed.version) == (1, 4, 7)
    assert (first.uri, first.byterange, first.cue_out_start) == (BASE_URL + "all.mp4", "70@150", True)
    assert (first.init_section.uri, first.key.uri) == (BASE_URL + "init.mp4", "http://origin.test/key")
    assert (second.uri, second.discontinuity, second.key.method) == ("http://ads.test/ad.mp4", True, "NONE")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html>",
        "#EXTM3U\nv.ts",
        "#EXTM3U\n#EXTINF:nan,\nv.ts",
        "#EXTM3U\n#EXTINF:1,\nhttp://[",
        "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\nhttp://[",
        "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1",
        "#EXTM3U\n#EXT-X-MAP:",
        "#EXTM3U\n#EXT-X-DEFINE:NAME=a",
        "#EXTM3U\n#EXT-X-TARGETDURATION:inf",
    ],
)
def test_invalid_playlist_is_rejected(text):
    with pytest.raises(UsageError):
        MasterPlaylist(text, BASE_URL)
        parse_media_playlist(text, BASE_URL)


def update_rendition(rendition, text, now):
    """Return (sequence, discontinuity_sequence) of each released segment."""
    rendition.delayed.extend(rendition.update_origin(parse_media_playlist(text, BASE_URL), now))
    return [(item.segment.sequence, item.segment.discontinuity_sequence) for item in rendition.release_segments(now)]


def test_segments_are_delayed_and_short_origin_window_is_detected():
    rendition = Rendition(delay_s=2)
    assert update_rendition(rendition, build_playlist(0, 3), 100) == [(0, 0)]
    assert update_rendition(rendition, build_playlist(0, 3), 100.9) == []
    assert update_rendition(rendition, build_playlist(0, 5), 102) == [(1, 0), (2, 0)]
    update_rendition(rendition, build_playlist(1, 5), 103)
    assert not rendition.is_origin_too_short
    update_rendition(rendition, build_playlist(4, 3), 104)
    assert rendition.is_origin_too_short


def test_sequence_numbers_increase_across_stale_copies_uncounted_discontinuities_restarts_and_gaps():
    rendition = Rendition(delay_s=0)
    assert update_rendition(rendition, build_playlist(7, 2, discontinuities=[8]), 0) == [(7, 0), (8, 1)]
    assert update_rendition(rendition, build_playlist(6, 2), 1) == []
    assert update_rendition(rendition, build_playlist(9, 1), 2) == [(9, 1)]
    assert update_rendition(rendition, build_playlist(9, 2, discontinuities=[10]), 3) == [(10, 2)]
    assert update_rendition(rendition, build_playlist(0, 1), 4) == [(11, 3)]
    assert update_rendition(rendition, build_playlist(0, 2, prefix="other"), 5) == [(12, 4), (13, 4)]
    assert update_rendition(rendition, build_playlist(5, 1, prefix="other"), 9) == [(17, 4)]
    assert [segment.sequence for segment in rendition.window] == [17]


def create_timeline(*anchors):
    timeline = Timeline()
    timeline.anchors.extend(Anchor(audio_ms=audio_ms, pts=pts % PTS_MODULUS) for audio_ms, pts in anchors)
    return timeline


@given(
    runs=st.lists(
        st.tuples(
            st.sampled_from([0, 126_000, PTS_MODULUS - 360_000, 2**32]), st.integers(3, 20), st.integers(0, 9000)
        ),
        min_size=1,
        max_size=5,
    ),
    latency_ms=st.integers(0, 2500),
)
def test_each_segment_maps_to_its_sender_run_when_timestamps_repeat(runs, latency_ms):
    anchors, segments, run_start_ms = [], [], 0
    for pts, count, outage_ms in runs:
        anchors.append((run_start_ms, pts))
        segments += [(run_start_ms + 2000 * index, (pts + 180_000 * index) % PTS_MODULUS) for index in range(count)]
        run_start_ms += 2000 * count + outage_ms
    timeline = Timeline()
    for start_ms, pts in segments:
        received_ms = start_ms + 2000 + latency_ms
        timeline.anchors = create_timeline(*(anchor for anchor in anchors if anchor[0] <= received_ms)).anchors
        intervals = timeline.map_segment(pts, 2000, received_ms, start_ms + latency_ms)
        assert intervals == [TimelineInterval(start_ms, start_ms + 2000, start_ms)]


def test_one_anchor_spans_several_pts_periods():
    start_ms = 5 * 86_400_000
    pts = (77 + start_ms * 90) % PTS_MODULUS
    intervals = create_timeline((0, 77)).map_segment(pts, 2000, start_ms + 9000, start_ms + 1000)
    assert intervals == [TimelineInterval(start_ms, start_ms + 2000, start_ms)]


def test_segment_is_split_at_lost_audio_and_at_a_stall():
    lossy = create_timeline((0, 0), (500, 90 * 1500))
    assert lossy.map_segment(0, 2000, 9000, 0) == [TimelineInterval(0, 500, 0), TimelineInterval(500, 1000, -1000)]
    stalled = create_timeline((0, 0), (8000, 90 * 3000))  # The stall was padded with 5 s of silence.
    assert stalled.map_segment(0, 2000, 12_000, 0) == [TimelineInterval(0, 2000, 0)]
    expected = [TimelineInterval(2000, 3000, 2000), TimelineInterval(8000, 9000, 7000)]
    assert stalled.map_segment(180_000, 2000, 12_000, 0) == expected
    assert stalled.map_segment(360_000, 2000, 12_000, 0) == [TimelineInterval(9000, 11_000, 9000)]


def test_advertisement_with_unrelated_timestamps_is_unmapped_and_does_not_affect_later_segments():
    timeline = create_timeline((0, 900_000))
    timeline.map_segment(900_000, 2000, 9000, 0)
    assert timeline.map_segment(90 * 3_600_000, 2000, 9000, 2000) == []
    assert timeline.map_segment(900_000 + 360_000, 2000, 9000, 4000) == [TimelineInterval(4000, 6000, 4000)]


class HlsHarness:
    """A session's logs and an origin, both driven by the test. Segment n is second n of the session."""

    def __init__(self):
        self.bus, self.origin_playlist, self.error, self.missing_files = MemoryBus(), None, "", set()
        self.served_files = {}

    def handle_request(self, request):
        name = request.url.path.rpartition("/")[2]
        if name in self.missing_files or not self.origin_playlist:
            return httpx2.Response(404)
        if name.endswith(".m3u8"):
            return httpx2.Response(200, text=self.origin_playlist)
        assert request.headers["Range"] == "bytes=0-16383"
        return httpx2.Response(200, content=encode_ts_segment((FIRST_PTS + 90_000 * int(name[1:-3])) % PTS_MODULUS))

    async def set_languages(self, *langs):
        await self.bus.append_message(subjects.get_session_log("s"), Session(id="s", target_langs=langs))

    async def append_commit(self, lang, text="", start_ms=0, **fields):
        log = subjects.get_commit_log("s", lang)
        seq = entry.message.seq + 1 if (entry := await self.bus.get_last_entry(log)) else 1
        times = {"start_ms": start_ms, "end_ms": start_ms + 100, "audio_ms": start_ms}
        await self.bus.append_message(log, Commit(lang=lang, seq=seq, text=text, **times, **fields))

    async def advance_audio(self, position_s):
        await self.bus.append_message(subjects.get_audio_log("s"), AudioChunk(start_ms=1000 * position_s))

    async def publish_segments(self, first, count, **options):
        """List the segments at the origin, and wait until the output has published the last one."""
        await self.advance_audio(first + count)
        self.origin_playlist = build_playlist(first, count, **options)
        await self.wait_until(lambda: f"v{first + count - 1}.ts".encode() in self.served_files.get("media-0.m3u8", b""))

    async def wait_until(self, predicate):
        async with asyncio.timeout(30):
            while not predicate():
                assert not self.task.done() or self.task.result()
                await asyncio.sleep(0.01)

    @contextlib.asynccontextmanager
    async def run_output(self, resumed=False, restrictions=(), **fields):
        class MockTransportRestrictions(AccessRestrictions):
            def create_async_http_client(_):
                return super().create_async_http_client(transport=httpx2.MockTransport(self.handle_request))

        set_error = functools.partial(setattr, self, "error")
        context = OutputContext(
            self.bus, "s", MockTransportRestrictions(*restrictions), set_error, self.served_files, resumed
        )
        spec = HlsOutput(**{"kind": "hls", "playlist": BASE_URL + "v.m3u8?key=secret", "delay_s": 0, **fields})
        self.task = asyncio.create_task(playlist_publisher.deliver_hls(context, spec))
        try:
            await self.wait_until(lambda: self.error or self.served_files)
            yield
        finally:
            self.task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self.task

    def parse_playlist(self, name):
        return m3u8.loads(self.served_files[name].decode())

    def list_cues(self, lang):
        """Return (start_ms, end_ms, text) in session time, converted with each segment's X-TIMESTAMP-MAP."""
        cues = []
        for segment in self.parse_playlist(f"subtitles-{lang}.m3u8").segments:
            text = self.served_files[segment.uri].decode()
            for cue in webvtt.from_string(text):
                local, pts = text.split("\n")[1].removeprefix("X-TIMESTAMP-MAP=LOCAL:").split(",MPEGTS:")
                assert int(pts) < PTS_MODULUS
                offset_ms = (int(pts) - FIRST_PTS) % PTS_MODULUS // 90 - parse_time_ms(local)
                cues.append((parse_time_ms(cue.start) + offset_ms, parse_time_ms(cue.end) + offset_ms, cue.raw_text))
        return cues


def parse_time_ms(timestamp):
    return round(1000 * sum(float(part) * 60**power for power, part in enumerate(timestamp.split(":")[::-1])))


@pytest.fixture
async def harness(monkeypatch, no_task_left):
    monkeypatch.setattr(playlist_publisher, "PUBLISH_INTERVAL_S", 0.01)
    monkeypatch.setattr(playlist_publisher, "RETRY_INTERVAL_S", 0.02)
    monkeypatch.setattr(playlist_publisher, "POLLS_PER_TARGET_DURATION", 50)
    harness = HlsHarness()
    await harness.set_languages("de")
    await harness.bus.append_message(subjects.get_clock_log("s"), Anchor(pts=FIRST_PTS))
    return harness


async def test_cue_spans_segments_and_wraparound_and_is_flushed_at_session_end(harness):
    async with harness.run_output():
        assert harness.error == "the video's playlist: the server answers 404"
        await harness.append_commit("de", "<b>-->&\n", 700)
        await harness.publish_segments(0, 2)
        await harness.append_commit("de", last=True, start_ms=2000)
        harness.origin_playlist = build_playlist(0, 5, discontinuities=[3])
        await asyncio.wait_for(harness.task, 30)
    text = "&lt;b&gt;--&gt;&amp;"
    assert harness.list_cues("de") == [(700, 1000, text), (1000, 2000, text), (2000, 3000, text), (3000, 3700, text)]
    for name in ("media-0.m3u8", "subtitles-de.m3u8"):
        playlist = harness.parse_playlist(name)
        assert playlist.is_endlist
        assert [segment.discontinuity for segment in playlist.segments] == [False] * 3 + [True, False]
    assert harness.error == ""


async def test_publishing_continues_after_session_failure_with_bounded_file_count(harness, tmp_path):
    (tmp_path / "subtitles-fr-900.vtt").touch()
    (tmp_path / "unrelated.vtt").touch()
    all_segments = {}
    async with harness.run_output(folder=str(tmp_path)):
        await harness.append_commit("de", "Hallo", 100)
        await harness.append_commit("de", last=True, error="the model failed")
        for first in range(0, 30, 2):
            await harness.publish_segments(first, 4, discontinuities=[5], ended=first == 28)
            for name, content in harness.served_files.items():
                assert name.endswith(".m3u8") or all_segments.setdefault(name, content) == content
        await asyncio.wait_for(harness.task, 30)
    assert harness.error == "de: the model failed"
    assert (len(all_segments), len(harness.served_files)) == (32, 13)
    subtitles = harness.parse_playlist("subtitles-de.m3u8")
    assert (subtitles.media_sequence, subtitles.discontinuity_sequence, subtitles.is_endlist) == (28, 1, True)
    on_disk = await asyncio.to_thread(lambda: {path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert on_disk.pop(".livesub-files.json")
    assert on_disk == {**harness.served_files, "unrelated.vtt": b"", "subtitles-fr-900.vtt": b""}


async def test_language_added_while_live_is_aligned_with_video(harness):
    async with harness.run_output():
        await harness.publish_segments(0, 2)
        await harness.set_languages("de", "fr")
        await harness.append_commit("fr", "Salut", 2500)
        await harness.publish_segments(0, 3)
    assert [media.language for media in harness.parse_playlist("master.m3u8").media] == ["de", "fr"]
    assert len(harness.parse_playlist("subtitles-fr.m3u8").segments) == 3
    assert harness.list_cues("fr") == [(2500, 3000, "Salut")]


@pytest.mark.parametrize("resumed", [False, True])
async def test_late_start_omits_earlier_text(harness, resumed):
    await harness.append_commit("de", "Alt.", 3100)
    await harness.advance_audio(4)
    harness.origin_playlist = build_playlist(0, 4)
    async with harness.run_output(resumed):
        await harness.append_commit("de", " Neu.", 4200)
        await harness.publish_segments(0, 5)
    assert harness.list_cues("de") == [(4200, 5000, "Neu.")]
    assert harness.parse_playlist("media-0.m3u8").media_sequence == 0
    assert harness.parse_playlist("subtitles-de.m3u8").media_sequence == 4 * resumed


async def test_resumed_output_publishes_text_that_was_still_delayed(harness):
    await harness.append_commit("de", "Alt.", 1100)
    await harness.append_commit("de", " Neu.", 3200)
    await harness.advance_audio(4)
    harness.origin_playlist = build_playlist(0, 4)
    async with harness.run_output(resumed=True, delay_s=0.95):
        await harness.publish_segments(0, 4)
    assert harness.list_cues("de") == [(3200, 4000, "Neu.")]


async def test_unreadable_segment_uses_timestamps_predicted_from_its_predecessor(harness):
    harness.missing_files = {"v1.ts"}
    async with harness.run_output():
        await harness.append_commit("de", "Hallo", 1200)
        await harness.publish_segments(0, 1)
        await harness.publish_segments(0, 2)
    assert harness.list_cues("de") == [(1200, 2000, "Hallo")]
    assert harness.error == "the video's segments: the server answers 404"


async def test_errors_name_their_cause_and_video_continues(harness, tmp_path):
    (tmp_path / "file").touch()
    await harness.bus.delete_log(subjects.get_clock_log("s"))
    await harness.bus.append_message(subjects.get_clock_log("s"), Anchor(pts=10**9))
    async with harness.run_output(folder=str(tmp_path / "file")):
        await harness.publish_segments(0, 2)
        await harness.publish_segments(1, 2)
        await harness.wait_until(lambda: "cannot write" in harness.error)
        assert "too short for the delay: have it list 3 s" in harness.error
        assert "timestamps are not among the feed's" in harness.error
        harness.origin_playlist += "#" * origin_client.MAX_PLAYLIST_BYTES
        await harness.wait_until(lambda: "over the limit of 4 MiB" in harness.error)
    assert "secret" not in harness.error


async def test_commit_reader_failure_is_logged_and_fails_the_output(harness, monkeypatch, caplog):
    monkeypatch.setattr(Layout, "add_commit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with harness.run_output():
            await harness.append_commit("de", "Hallo", 100)
            await asyncio.wait_for(harness.task, 30)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("allowed_hosts", "folder"), [([], None), (["origin.test"], "..")])
async def test_restricted_output_rejects_forbidden_host_or_directory(harness, tmp_path, allowed_hosts, folder):
    with pytest.raises(ForbiddenError):
        async with harness.run_output(restrictions=(allowed_hosts, tmp_path), folder=folder):
            pass


@given(st.binary(max_size=400), st.integers(0, 600))
def test_truncated_segment_yields_timestamps_or_none(noise, length):
    segment = encode_ts_segment(900_000)
    assert read_segment_timestamps(segment) == SegmentTimestamps(900_000, 900_000)
    assert read_segment_timestamps(noise) is None
    assert isinstance(read_segment_timestamps(segment[:length] + noise), SegmentTimestamps | None)
