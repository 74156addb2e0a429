"""Decodes the frames of one audio track, follows it when its stream changes, and records what cannot be decoded."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import av
from av.container import InputContainer

from livesub.errors import LivesubError
from livesub.gateway.feeds.byte_window import ByteWindow
from livesub.gateway.feeds.network_reader import NetworkReader

RESTARTABLE_FORMATS = ("mpegts", "ogg")  # Their audio can move to a stream that FFmpeg's demuxer does not follow.
MIN_LOST_S, MIN_TRUNCATED_S = 0.1, 1.0

_FORMATS_WITHOUT_TIMESTAMPS = {"aac", "loas", "mp3", "ac3", "eac3"}
_FORMATS_WITHOUT_GAPS = {"flac", "ogg", "wav"}
_SEQUENTIAL_FORMATS = {"matroska,webm", "flv", "asf"}  # Their packets are read in file order.
_MIN_UNKNOWN_WAV_BYTES = 0x7F00_0000  # A program that streams WAV declares about 2 or 4 GiB.
_MAX_CONSECUTIVE_DEMUX_ERRORS = 100
_MIN_UNDECODED_BYTES = 4000
_OGG_FIRST_PAGE = b"OggS\0\2"

type OpenTrack = tuple[InputContainer, av.AudioStream]


class FrameReader:
    def __init__(self, container: InputContainer, reader: NetworkReader | None, file: object) -> None:
        self._format_name, self._reader = container.format.name, reader
        self._timeout_s = reader.timeout_s if reader and reader.live is not False else math.inf
        self._deadline = time.monotonic() + self._timeout_s
        self._start_s = (container.start_time or 0) / av.time_base
        self._declared_end_s = _get_declared_end_s(container, file)
        self._end_s = self._demuxed_end_s = self._start_s  # Of the latest frame, and of the packets of all tracks.
        self._has_error, self._sample_rates = False, set[int]()
        self._position: int | None = None  # Of the latest packet that gave a frame, in the current container.
        self.lost_spans: list[tuple[float, float]] = []  # In seconds from the start.

    def read_frames(self, container: InputContainer, track: av.AudioStream) -> Generator[av.AudioFrame]:
        yield from self._decode_track(container, track)
        if self._declared_end_s - self._demuxed_end_s > MIN_TRUNCATED_S:
            self._record_loss(self._declared_end_s)
        elif self._has_error:
            self._record_loss(self._demuxed_end_s)

    def read_restarting(
        self, window: ByteWindow, opened: OpenTrack | None, open_track: Callable[[], OpenTrack]
    ) -> Generator[av.AudioFrame]:
        """Whenever bytes give no audio, open a new demuxer after the last packet that did."""
        base, stream_key, is_ogg = 0, None, self._format_name == "ogg"
        # Only MPEG-TS can restart at any packet. An Ogg demuxer reports a link that it cannot follow.
        reset_idle = (lambda: None) if is_ogg else window.reset_idle
        while True:
            self._position, failure = None, None
            try:
                container, track = opened or open_track()
                # The last packets may be decoded twice.
                is_same_stream = stream_key == (stream_key := (track.id, track.cctx.name))
                repeated_until_s = self._end_s if is_same_stream and not is_ogg else -math.inf
                reset_idle()
                if is_ogg and base:  # A link's timestamps are unrelated to the previous one's.
                    self._end_s = math.inf
                with container:
                    for frame in self._decode_track(container, track, repeated_until_s):
                        yield frame
                        reset_idle()
            except (av.FFmpegError, LivesubError) as error:
                failure = error
            if time.monotonic() > self._deadline:
                raise TimeoutError
            if self._position is None:
                position = window.position
                if not window.is_interrupted and not (failure and position > base):
                    break
            else:
                position = base + self._position + 1
                if not window.is_interrupted and not failure and window.position - position < _MIN_UNDECODED_BYTES:
                    break
            window.rewind_to(position)
            if is_ogg and not window.skip_to(_OGG_FIRST_PAGE):
                if failure:
                    raise failure
                break
            base, opened = window.position, None
        if self._has_error:
            self._record_loss(self._demuxed_end_s)

    def _decode_track(
        self, container: InputContainer, track: av.AudioStream, repeated_until_s: float = -math.inf
    ) -> Iterator[av.AudioFrame]:
        """Time out if a live stream sends only packets of other tracks."""
        end_position = math.inf
        for packet in _demux_packets(container):
            if (
                self._format_name in _SEQUENTIAL_FORMATS and packet.pos is not None
            ):  # The demuxer skips damage silently.
                self._has_error |= packet.pos - end_position > _MIN_UNDECODED_BYTES
                end_position = packet.pos + packet.size
            if packet.pts is not None and packet.time_base:
                end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._demuxed_end_s = max(self._demuxed_end_s, end_s)
            if packet.stream and packet.stream.index == track.index:
                try:
                    frames = track.cctx.decode(packet)
                except av.FFmpegError:
                    frames, self._has_error = [], True  # `TimestampSynchronizer` fills the gap.
                if frames:
                    self._position = packet.pos or self._position or 0
                for frame in frames:
                    if frame.time is None or not repeated_until_s - 2 < frame.time < repeated_until_s - 0.01:
                        yield self._accept_frame(frame)
                        self._deadline = time.monotonic() + self._timeout_s
            if time.monotonic() > self._deadline:
                raise TimeoutError

    def _accept_frame(self, frame: av.AudioFrame) -> av.AudioFrame:
        self._sample_rates.add(frame.sample_rate)
        if self._format_name in _FORMATS_WITHOUT_TIMESTAMPS:
            _correct_generated_pts(frame, self._reader.start_s if self._reader else None, len(self._sample_rates) > 1)
        start_s = self._end_s if frame.time is None else frame.time
        if self._has_error or self._format_name in _FORMATS_WITHOUT_GAPS:
            self._record_loss(start_s)
        self._end_s, self._has_error = start_s + frame.samples / frame.sample_rate, False
        return frame

    def _record_loss(self, end_s: float) -> None:
        if end_s - self._end_s > MIN_LOST_S:
            self.lost_spans.append((self._end_s - self._start_s, end_s - self._start_s))


def _get_declared_end_s(container: InputContainer, file: object) -> float:
    """Return 0 if it is unknown. FFmpeg estimates it for MP3 without an encoder's header, and for a truncated WAV."""
    duration_s = (container.duration or 0) / av.time_base
    if container.format.name == "wav":
        if not (isinstance(file, Path) and file.is_file()):
            return 0
        with file.open("rb") as wav_file:
            declared_size = int.from_bytes(wav_file.read(8)[4:], "little")
        return duration_s * declared_size / file.stat().st_size if declared_size < _MIN_UNKNOWN_WAV_BYTES else 0
    return 0 if container.format.name in _FORMATS_WITHOUT_TIMESTAMPS and not container.start_time else duration_s


def _demux_packets(container: InputContainer) -> Iterator[av.Packet[av.stream.Stream]]:
    """Yield every packet, skipping corrupt data."""
    error_count = 0
    while True:
        try:
            for packet in container.demux():
                error_count = 0
                yield packet
            return
        except av.InvalidDataError:
            error_count += 1
            if error_count > _MAX_CONSECUTIVE_DEMUX_ERRORS:
                raise


def _correct_generated_pts(frame: av.AudioFrame, start_s: float | None, sample_rate_changed: bool) -> None:
    """FFmpeg generates missing timestamps from zero, assuming a constant sample rate."""
    if sample_rate_changed:
        frame.pts = None
    elif start_s and frame.pts is not None and frame.time_base:
        frame.pts += round(start_s / frame.time_base)
