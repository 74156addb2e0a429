"""Polls the origin's playlists, reads the session's logs, and publishes segments after the delay."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace

from livesub.bus import subjects
from livesub.bus.commits import follow_commits, get_next_seq, watch_session
from livesub.config.plans import HlsOutput
from livesub.errors import LivesubError, UsageError
from livesub.messages.audio import get_chunk_end_ms
from livesub.messages.pts import PTS_PER_MS
from livesub.outputs.hls import playlists
from livesub.outputs.hls.directory_writer import DirectoryWriter
from livesub.outputs.hls.origin_client import OriginClient, SegmentTimestamps
from livesub.outputs.hls.playlists import Location, MasterPlaylist, MediaPlaylist, Segment, format_subtitles_name
from livesub.outputs.hls.rendition import MIN_TARGET_DURATIONS, DelayedSegment, Rendition
from livesub.outputs.hls.subtitle_track import EMPTY_SEGMENT, SubtitleTrack, render_webvtt_segment
from livesub.outputs.hls.timeline import TOLERANCE_MS, Timeline
from livesub.outputs.output_context import OutputContext
from livesub.runtime.tasks import TaskSet, run_concurrently, wait_for_first
from livesub.subtitles.layout import Layout

MAX_PLAYLISTS = 64
PUBLISH_INTERVAL_S, RETRY_INTERVAL_S = 0.1, 1.0
POLLS_PER_TARGET_DURATION = 3
GRACE_SEGMENTS = 2  # A file stays available after its removal for one playlist length plus this many segments.
CUE_TTL_MS = 600_000  # Text that no segment has consumed by then is dropped.


async def deliver_hls(context: OutputContext, spec: HlsOutput) -> None:
    """Return when the video ends, or when the session has ended normally and its text is published."""
    context.restrictions.check_url(spec.playlist)
    async with context.restrictions.create_async_http_client() as client:
        await _PlaylistPublisher(context, spec, OriginClient(client)).run_tasks()


class _PlaylistPublisher:
    def __init__(self, context: OutputContext, spec: HlsOutput, origin: OriginClient) -> None:
        self._context, self._spec, self._origin = context, spec, origin
        self._files = context.served_files
        self._writer = DirectoryWriter(context.restrictions.resolve_output_path(spec.folder)) if spec.folder else None
        self._delay_ms = round(spec.delay_s * 1000)
        self._timeline = Timeline()
        self._tracks: dict[str, SubtitleTrack] = {}
        self._active_langs: list[str] = []
        self._errors: dict[str, str] = {}
        self._master: MasterPlaylist | None = None
        self._renditions: list[Rendition] = []
        self._session_loaded = asyncio.Event()
        self._received_ms = 0
        self._local_ms = TOLERANCE_MS  # A cue may start that much before its segment.
        # The next segment's (sequence, discontinuity_sequence), and its timestamps in case they cannot be fetched.
        self._predicted: dict[tuple[int, int], SegmentTimestamps] = {}
        self._subtitled_sequences: deque[int] = deque()
        self._logs_ended_at = math.inf
        self._is_video_past_session_end = False

    async def run_tasks(self) -> None:
        await wait_for_first(
            self._publish_until_end(), self._poll_origin(), self._watch_session(), self._read_anchors()
        )

    def _report_error(self, component: str, message: str) -> None:
        if message != self._errors.get(component, ""):
            self._errors[component] = message
            self._context.report_error("; ".join(f"{key}: {text}" for key, text in self._errors.items() if text))

    @contextmanager
    def _capture_error(self, component: str) -> Iterator[None]:
        """Report and suppress a LivesubError. Success clears the error of `component`."""
        try:
            yield
        except LivesubError as error:
            self._report_error(component, str(error))
        else:
            self._report_error(component, "")

    async def _update_received_ms(self) -> None:
        chunk = await self._context.bus.get_last_message(subjects.get_audio_log(self._context.session_id))
        audio_ms = get_chunk_end_ms(chunk)  # 0 after the session ends, which deletes the audio log.
        self._received_ms = max(self._received_ms, audio_ms, *(track.received_ms for track in self._tracks.values()))

    async def _read_anchors(self) -> None:
        async with aclosing(self._context.bus.read_log(subjects.get_clock_log(self._context.session_id))) as batches:
            async for batch in batches:
                self._timeline.anchors.extend(entry.message for entry in batch)

    async def _watch_session(self) -> None:
        bus, session_id = self._context.bus, self._context.session_id
        async with TaskSet() as readers, aclosing(watch_session(bus, session_id)) as sessions:
            async for session in sessions:
                for lang in [lang for lang in session.target_langs if lang not in self._tracks]:
                    first_new_seq = await get_next_seq(bus, session_id, lang)
                    await self._update_received_ms()
                    is_added = self._session_loaded.is_set()
                    min_start_ms = self._timeline.position_ms if is_added else self._received_ms - self._delay_ms
                    track = self._tracks[lang] = SubtitleTrack(Layout(lang, self._spec, self._delay_ms))
                    commits = follow_commits(bus, session_id, lang)
                    readers.start_task(track.read_commits(commits, first_new_seq, min_start_ms))
                    for sequence in self._subtitled_sequences:
                        self._files[format_subtitles_name(lang, sequence)] = EMPTY_SEGMENT
                self._active_langs = [lang for lang in session.target_langs if lang not in session.removed_langs]
                self._session_loaded.set()

    async def _poll_origin(self) -> None:
        while True:
            with self._capture_error("the video's playlist"):
                master = MasterPlaylist(*await self._origin.fetch_playlist(self._spec.playlist))
                break
            await asyncio.sleep(RETRY_INTERVAL_S)
        if len(master.urls) > MAX_PLAYLISTS:
            raise UsageError(f"the master playlist references more than {MAX_PLAYLISTS} playlists")
        self._master, self._renditions = master, [Rendition(self._spec.delay_s) for _ in master.urls]
        await run_concurrently(*(self._poll_rendition(master, index) for index in range(len(master.urls))))

    async def _poll_rendition(self, master: MasterPlaylist, index: int) -> None:
        rendition, resuming = self._renditions[index], self._context.resumed
        while True:
            with self._capture_error(playlists.format_media_name(index)):
                text, url = await self._origin.fetch_playlist(master.urls[index])
                playlist = await asyncio.to_thread(playlists.parse_media_playlist, text, url)
                now = time.monotonic()
                added = rendition.update_origin(playlist, now)
                if index == master.reference_index:
                    for delayed in added:  # The previous owner may have published the segments that are already due.
                        delayed.needs_subtitles = not resuming or delayed.complete_at + self._spec.delay_s > now
                    await run_concurrently(*(self._fetch_timestamps(item) for item in added if item.needs_subtitles))
                rendition.delayed.extend(added)
                resuming = resuming and not added
                if rendition.is_origin_too_short:
                    required_s = rendition.min_origin_window_s
                    raise LivesubError(
                        f"the video's playlist is too short for the delay: have it list {required_s:g} s"
                    )
            await asyncio.sleep(rendition.origin.target_duration_s / POLLS_PER_TARGET_DURATION)

    async def _fetch_timestamps(self, delayed: DelayedSegment) -> None:
        with self._capture_error("the video's segments"):
            delayed.timestamps = await self._origin.fetch_timestamps(delayed.segment)

    async def _publish_until_end(self) -> None:
        await self._session_loaded.wait()
        ended = False
        while not ended:
            await asyncio.sleep(PUBLISH_INTERVAL_S)
            with self._capture_error("the session"):
                await self._update_received_ms()
            for lang, track in self._tracks.items():
                self._report_error(lang, track.error)
                if self._received_ms > CUE_TTL_MS:
                    track.layout.pop_cues(self._received_ms - CUE_TTL_MS)
            ended = self._publish_due_segments(time.monotonic())
            if self._writer:
                await self._context.verify_ownership()
                with self._capture_error("the folder"):
                    await asyncio.to_thread(self._writer.sync_files, dict(self._files))

    def _publish_due_segments(self, now: float) -> bool:
        """Return whether the output has ended."""
        tracks = self._tracks.values()
        if all(track.ended for track in tracks) and not all(track.error for track in tracks):
            self._logs_ended_at = min(self._logs_ended_at, now)
        flushing = self._logs_ended_at <= now  # No more text will arrive, so the delay no longer applies.
        if not self._master:
            return flushing
        reference = self._renditions[self._master.reference_index]
        changed = False
        for rendition in self._renditions:
            for delayed in rendition.release_segments(math.inf if flushing else now):
                changed = True
                if rendition is reference and delayed.needs_subtitles:
                    self._write_subtitle_segments(delayed, now)
        stalled = now - max(reference.updated_at, self._logs_ended_at) > reference.min_window_s
        video_ended = reference.origin.ended and all(item.is_drained for item in self._renditions if item.origin.ended)
        has_pending_cues = any(track.layout.next_cue is not None for track in tracks)
        text_published = self._timeline.position_ms >= self._received_ms and not has_pending_cues
        ended = video_ended or (flushing and (text_published or self._is_video_past_session_end or stalled))
        if changed or ended:
            self._write_playlists(self._master, reference, ended)
        return ended

    def _write_subtitle_segments(self, delayed: DelayedSegment, now: float) -> None:
        segment, duration_ms = delayed.segment, round(delayed.segment.duration_s * 1000)
        timestamps = delayed.timestamps or self._predicted.get((segment.sequence, segment.discontinuity_sequence))
        intervals = []
        if timestamps:
            ticks = duration_ms * PTS_PER_MS
            following = SegmentTimestamps(timestamps.feed_pts + ticks, timestamps.player_pts + ticks)
            self._predicted = {(segment.sequence + 1, segment.discontinuity_sequence): following}
            estimate_ms = self._received_ms - round((now - delayed.complete_at) * 1000) - duration_ms
            intervals = self._timeline.map_segment(timestamps.feed_pts, duration_ms, self._received_ms, estimate_ms)
            unmatched = not intervals and estimate_ms > 0 and not all(track.ended for track in self._tracks.values())
            self._report_error("timing", "the video's timestamps are not among the feed's" if unmatched else "")
        for lang, track in self._tracks.items():
            cues = track.pop_segment_cues(intervals)
            self._files[format_subtitles_name(lang, segment.sequence)] = (
                render_webvtt_segment(cues, segment.sequence, timestamps.player_pts, self._local_ms)
                if timestamps
                else EMPTY_SEGMENT
            )
        self._local_ms += duration_ms
        self._subtitled_sequences.append(segment.sequence)
        self._is_video_past_session_end = not intervals and delayed.complete_at > self._logs_ended_at

    def _write_playlists(self, master: MasterPlaylist, reference: Rendition, ended: bool) -> None:
        sequences = self._subtitled_sequences
        texts = {playlists.MASTER_NAME: master.render_with_subtitles(self._active_langs)} if sequences else {}
        for index, rendition in enumerate(self._renditions):
            if rendition.window:
                playlist = replace(rendition.origin, segments=list(rendition.window), ended=ended)
                texts[playlists.format_media_name(index)] = playlists.render_media_playlist(playlist)
        subtitled = [segment for segment in reference.window if sequences and segment.sequence >= sequences[0]]
        for lang in self._tracks if subtitled else ():
            segments = [_create_subtitle_segment(segment, lang) for segment in subtitled]
            playlist = MediaPlaylist(reference.origin.target_duration_s, ("#EXT-X-VERSION:3",), segments, ended)
            texts[format_subtitles_name(lang)] = playlists.render_media_playlist(playlist)
        self._files.update({name: text.encode() for name, text in texts.items()})
        while len(sequences) > 2 * max(len(reference.window), MIN_TARGET_DURATIONS) + GRACE_SEGMENTS:
            expired = sequences.popleft()
            for lang in self._tracks:
                del self._files[format_subtitles_name(lang, expired)]


def _create_subtitle_segment(video: Segment, lang: str) -> Segment:
    date_tags = tuple(tag for tag in video.tags if tag.startswith(playlists.DATE_TAG))
    location = Location(format_subtitles_name(lang, video.sequence))
    return Segment(video.sequence, video.discontinuity_sequence, video.duration_s, location, date_tags)
