"""Reads an HLS feed, delivering each segment once across reconnections."""

import errno
import hashlib
import re
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass
from urllib.parse import urljoin

import av
import httpx2
import m3u8

from livesub.errors import UsageError
from livesub.gateway.feeds.audio_decoder import get_track_index
from livesub.gateway.feeds.http_reader import read_body, sanitize_http_errors
from livesub.gateway.feeds.network_reader import NetworkReader
from livesub.messages.pts import PTS_MODULUS, PTS_RATE
from livesub.outputs.hls.playlists import Location, parse_location

MAX_PLAYLIST_BYTES, MAX_SEGMENT_BYTES = 8 << 20, 128 << 20
RESUME_SEGMENT_COUNT = 3  # After a packager restart, reading resumes this many segments before the end.

_PACKED_AUDIO_TIMESTAMP = re.compile(rb"com\.apple\.streaming\.transportStreamTimestamp\0(.{8})", re.DOTALL)


@dataclass(frozen=True)
class _Segment:
    sequence: int
    location: Location
    init_section: Location | None
    key: Location | None
    iv: str
    is_discontinuous: bool

    def is_continuation_of(self, previous: _Segment) -> bool:
        is_next = self.sequence == previous.sequence + 1
        return is_next and self.init_section == previous.init_section and not self.is_discontinuous


class PlaylistTracker:
    """The read position in a playlist, kept across connections. `track` is None once it has selected a rendition."""

    def __init__(
        self, client: httpx2.Client, url: str, body: bytes, name: str, track: int | None, closed: threading.Event
    ) -> None:
        self._client, self._url, self._name, self._closed = client, url, name, closed
        self._entry_url, self._requested_track, self.track = url, track, track
        self._pending: deque[_Segment] = deque()
        self._next_sequence: int | None = None
        self._delivered_digests: deque[bytes] = deque(maxlen=256)
        self._load_playlist(body, url)
        self.live = not self._has_endlist

    def wait_for_segment(self, timeout_s: float) -> _Segment | None:
        """Return the next segment without consuming it, or None at the end of the playlist."""
        deadline = time.monotonic() + timeout_s
        while not self._pending and not self._has_endlist:
            if time.monotonic() > deadline or self._closed.wait(self._reload_at - time.monotonic()):
                raise TimeoutError
            url, self._url = self._url, self._entry_url  # After a failure, restart from the master playlist.
            self._load_playlist(*self._fetch_resource(Location(url), MAX_PLAYLIST_BYTES))
        return self._pending[0] if self._pending else None

    def download_segment(self, with_init_section: bool) -> bytes:
        """Consume the next segment. Return b"" for a duplicate. After a 404, the next attempt skips the segment."""
        segment = self._pending[0]
        try:
            init = self._fetch_resource(segment.init_section)[0] if segment.init_section and with_init_section else b""
            data = self._fetch_resource(segment.location)[0]
            if segment.key:
                data = _decrypt_segment(data, self._fetch_resource(segment.key)[0], segment.iv)
        except OSError as error:
            self._next_sequence = segment.sequence + isinstance(error, FileNotFoundError)
            self._pending.clear()
            self._has_endlist = False  # Forces a reload: the window will have moved by the next attempt.
            raise
        self._pending.popleft()
        if self.live:
            if (digest := hashlib.sha256(data).digest()) in self._delivered_digests:
                return b""
            self._delivered_digests.append(digest)
        return init + data

    def _fetch_resource(self, location: Location, max_bytes: int = MAX_SEGMENT_BYTES) -> tuple[bytes, str]:
        """Return the body, and the URL after redirects."""
        headers = location.request_headers
        with sanitize_http_errors(), self._client.stream("GET", location.url, headers=headers) as response:
            if response.raise_for_status().status_code != 206 and headers:
                raise OSError(errno.EIO, "the server does not support the byte ranges in its playlist")
            return read_body(response.iter_bytes(), max_bytes), str(response.url)

    def _select_audio_uri(self, master: m3u8.M3U8) -> str:
        """Select the audio of the lowest-bandwidth variant that has audio."""
        if not master.playlists:
            raise OSError(errno.EINVAL, "its playlist lists no stream")
        variant = min(master.playlists, key=lambda entry: (_lacks_audio(entry), entry.stream_info.bandwidth or 0))
        group_id = variant.stream_info.audio
        renditions = [media for media in master.media if media.type == "AUDIO" and media.group_id == group_id]
        if not any(rendition.uri for rendition in renditions):
            return str(variant.uri)
        if self._requested_track is None:
            selected = max(renditions, key=lambda rendition: rendition.default == "YES")
        else:
            names = [" ".join(filter(None, [rendition.language, rendition.name])) for rendition in renditions]
            selected, self.track = renditions[get_track_index(self._name, self._requested_track, names)], None
        return str(selected.uri or variant.uri)

    def _load_playlist(self, body: bytes, url: str) -> None:
        try:
            playlist = m3u8.M3U8(body.decode("utf-8-sig"))
            if playlist.is_variant:
                location = Location(urljoin(url, self._select_audio_uri(playlist)))
                body, url = self._fetch_resource(location, MAX_PLAYLIST_BYTES)
                playlist = m3u8.M3U8(body.decode("utf-8-sig"))
            self._enqueue_segments(playlist, url)
        except ValueError, LookupError, TypeError, AttributeError, OverflowError:
            raise OSError(errno.EINVAL, "its playlist is damaged") from None
        self._url = url

    def _enqueue_segments(self, playlist: m3u8.M3U8, url: str) -> None:
        segments = _list_segments(playlist, url)
        self._has_endlist = bool(playlist.is_endlist)
        self.target_duration_s = min(max(float(playlist.target_duration or 1), 1), 60)
        self._reload_at = time.monotonic() + self.target_duration_s / 2
        if not segments:
            return
        if self._next_sequence is None:
            self._next_sequence = segments[0 if self._has_endlist else -1].sequence
        elif self._next_sequence > segments[-1].sequence + 1:  # A restart, or a stale copy that lists duplicates.
            self._next_sequence = segments[-RESUME_SEGMENT_COUNT:][0].sequence
        self._pending.extend(segment for segment in segments if segment.sequence >= self._next_sequence)
        self._next_sequence = segments[-1].sequence + 1


class SegmentReader(NetworkReader):
    """Reads consecutive segments, up to a boundary that needs a new decoder."""

    def __init__(self, playlist: PlaylistTracker, name: str, timeout_s: float) -> None:
        self.name, self.live = name, playlist.live
        self.timeout_s = max(timeout_s, 3 * playlist.target_duration_s)
        self._playlist = playlist
        self._previous: _Segment | None = None
        self._buffer = memoryview(b"")

    def fetch_bytes(self, size: int) -> bytes:
        while not self._buffer:
            if not (segment := self._playlist.wait_for_segment(self.timeout_s)):
                self.is_last = True
                return b""
            if self._previous and not segment.is_continuation_of(self._previous):
                self.is_continued = True
                return b""
            if data := self._playlist.download_segment(with_init_section=not self._previous):
                if not self._previous and (match := _PACKED_AUDIO_TIMESTAMP.search(data[:4096])):
                    self.start_s = int.from_bytes(match[1]) % PTS_MODULUS / PTS_RATE
                self._buffer, self._previous = memoryview(data), segment
        data, self._buffer = bytes(self._buffer[:size]), self._buffer[size:]
        return data


def _lacks_audio(variant: m3u8.Playlist) -> bool:
    codecs = variant.stream_info.codecs
    return bool(codecs) and not re.search("mp4a|ac-[34]|ec-3|opus|flac|mp3", codecs, re.IGNORECASE)


def _list_segments(playlist: m3u8.M3U8, base_url: str) -> list[_Segment]:
    segments, offset = [], 0
    for sequence, entry in enumerate((entry for entry in playlist.segments if entry.uri), playlist.media_sequence or 0):
        location = parse_location(urljoin(base_url, entry.uri), entry.byterange, offset)
        offset, init = location.end_offset, entry.init_section
        init_section = parse_location(urljoin(base_url, init.uri), init.byterange) if init else None
        key = entry.key if entry.key and entry.key.method != "NONE" else None
        if key and key.method != "AES-128":
            raise UsageError("the HLS feed is protected by DRM: only AES-128 can be read")
        iv = f"{int(key.iv, 16) if key and key.iv else sequence:032x}"
        key_location = Location(urljoin(base_url, key.uri)) if key else None
        segments.append(_Segment(sequence, location, init_section, key_location, iv, bool(entry.discontinuity)))
    return segments


def _decrypt_segment(data: bytes, key: bytes, iv: str) -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        options = {"key": key[:32].hex(), "iv": iv}
        try:
            with av.open(f"crypto:file:{file.name}", format="data", container_options=options) as container:
                return b"".join(map(bytes, container.demux()))
        except av.FFmpegError:
            raise OSError(errno.EINVAL, "a segment cannot be decrypted") from None
