"""A network feed, which may span many connections."""

import threading
from functools import partial

import httpx2

from livesub.gateway.feeds.audio_decoder import AudioDecoder, create_read_error
from livesub.gateway.feeds.feed_url import STREAM_SCHEMES, FeedUrl
from livesub.gateway.feeds.hls_reader import MAX_PLAYLIST_BYTES, PlaylistTracker, SegmentReader
from livesub.gateway.feeds.http_reader import HttpReader, read_body
from livesub.gateway.feeds.network_reader import NetworkReader
from livesub.gateway.feeds.subprocess_reader import SubprocessReader, build_copy_command
from livesub.transport.access_restrictions import AccessRestrictions

READ_TIMEOUT_S = 10.0
STALL_TIMEOUT_S = 2.0


class NetworkFeed:
    """`connect` blocks. `disconnect` and `close` are thread-safe."""

    def __init__(self, url: FeedUrl, restrictions: AccessRestrictions, track: int | None, channel: int | None) -> None:
        self.url, self._track, self._channel = url, track, channel
        self.is_stream = url.scheme in STREAM_SCHEMES
        self.reader: NetworkReader | None = None
        self._playlist: PlaylistTracker | None = None
        self._closed = threading.Event()
        self._reader_lock = threading.Lock()
        self._client = None if self.is_stream else restrictions.create_http_client(timeout=READ_TIMEOUT_S)
        if self.is_stream:
            build_copy_command(url.text)  # Raises if the program is not installed.

    @property
    def stall_timeout_s(self) -> float:
        """A longer wait for audio counts as an outage."""
        return STALL_TIMEOUT_S + (2 * self._playlist.target_duration_s if self._playlist else 0)

    def connect(self) -> AudioDecoder:
        self.reader = None
        try:
            if self._client:
                self.reader = self._open_http_reader(self._client)
            else:
                with self._reader_lock:  # Prevents a child process from starting after `close`.
                    if self._closed.is_set():
                        raise TimeoutError
                    self.reader = SubprocessReader(self.url.text, self.url.name, READ_TIMEOUT_S, self.url.is_listener)
        except OSError as error:
            raise create_read_error(self.url.name, error) from None
        track = self._playlist.track if self._playlist else self._track
        return AudioDecoder(self.reader, track=track, channel=self._channel)

    def disconnect(self) -> None:
        with self._reader_lock:
            if self.reader:
                self.reader.close()

    def close(self) -> None:
        self._closed.set()
        self.disconnect()
        if self._client:
            self._client.close()

    def _open_http_reader(self, client: httpx2.Client) -> NetworkReader:
        name = self.url.name
        if not self._playlist:
            reader = HttpReader(client, self.url.text, name, READ_TIMEOUT_S)
            if not reader.has_prefix(b"#EXTM3U", b"\xef\xbb\xbf#EXTM3U"):
                return reader
            with reader:
                body = read_body(iter(partial(reader.fetch_bytes, 1 << 16), b""), MAX_PLAYLIST_BYTES)
            self._playlist = PlaylistTracker(client, reader.url, body, name, self._track, self._closed)
        return SegmentReader(self._playlist, name, READ_TIMEOUT_S)
