"""Fetches playlists and segment timestamps from the HLS origin."""

import asyncio
import io
from dataclasses import dataclass, replace

import av
import httpx2

from livesub.errors import LivesubError, UnavailableError, UsageError
from livesub.messages.pts import PTS_RATE
from livesub.outputs.hls.playlists import Location, Segment

MAX_PLAYLIST_BYTES, MAX_INIT_BYTES = 4 * 2**20, 2**20
PROBE_SIZES = (16 * 2**10, 512 * 2**10)  # In bytes, tried in order until one contains a timestamp.
REQUEST_TIMEOUT_S = 5


@dataclass(frozen=True)
class SegmentTimestamps:
    """A segment's first PTS. The two differ if an fMP4 segment has an edit list."""

    feed_pts: int
    player_pts: int


class OriginClient:
    def __init__(self, client: httpx2.AsyncClient) -> None:
        self._client = client

    async def fetch_playlist(self, url: str) -> tuple[str, str]:
        """Return the text, and the URL after redirects."""
        body, final_url = await self._fetch_resource(Location(url), MAX_PLAYLIST_BYTES + 1)
        if len(body) > MAX_PLAYLIST_BYTES:
            raise UsageError(f"the playlist is over the limit of {MAX_PLAYLIST_BYTES // 2**20} MiB")
        return body.decode("utf-8-sig", "replace"), final_url

    async def fetch_timestamps(self, segment: Segment) -> SegmentTimestamps:
        init = (await self._fetch_resource(segment.init_section, MAX_INIT_BYTES))[0] if segment.init_section else b""
        for size in PROBE_SIZES:
            head, _ = await self._fetch_resource(
                replace(segment.location, length=segment.location.length or size), size
            )
            if timestamps := await asyncio.to_thread(read_segment_timestamps, init + head):
                return timestamps
        raise LivesubError("no timestamp found: segments must be MPEG-TS or fMP4, and not AES-128")

    async def _fetch_resource(self, location: Location, max_bytes: int) -> tuple[bytes, str]:
        """Return at most `max_bytes` of the body, and the URL after redirects."""
        if location.length:
            max_bytes = min(max_bytes, location.length)
            location = replace(location, length=max_bytes)
        body = bytearray()
        try:
            async with (
                asyncio.timeout(REQUEST_TIMEOUT_S),
                self._client.stream("GET", location.url, headers=location.request_headers) as response,
            ):
                if not response.is_success:
                    raise UnavailableError(f"the server answers {response.status_code}")
                is_partial = response.status_code == 206
                if location.offset and not is_partial:
                    raise UnavailableError("the server does not support byte ranges")
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) >= max_bytes + is_partial:  # Reading a range to its end keeps the connection open.
                        break
        except httpx2.UnsupportedProtocol, httpx2.InvalidURL:
            raise UsageError("its URL is not a valid http or https URL") from None
        except (httpx2.HTTPError, TimeoutError) as error:  # Their messages may contain the URL.
            raise UnavailableError(f"the server cannot be reached ({type(error).__name__})") from None
        return bytes(body[:max_bytes]), str(response.url)


def read_segment_timestamps(data: bytes) -> SegmentTimestamps | None:
    """`data` is the initialisation section, if there is one, followed by the first bytes of a segment."""
    is_mp4 = data[4:8] == b"ftyp"
    feed_pts = _read_first_pts(data, "mp4" if is_mp4 else "mpegts")
    player_pts = _read_first_pts(data, "mp4", ignore_editlist="1") if is_mp4 else feed_pts
    return None if feed_pts is None or player_pts is None else SegmentTimestamps(feed_pts, player_pts)


def _read_first_pts(data: bytes, container_format: str, **options: str) -> int | None:
    try:
        with av.open(io.BytesIO(data), "r", format=container_format, options=options) as container:
            for packet in container.demux(container.streams.video or container.streams.audio):
                if packet.pts is not None and packet.time_base:
                    return round(packet.pts * packet.time_base * PTS_RATE)
    except av.FFmpegError:
        pass
    return None
