"""Decodes one audio track of a file or byte stream, in any format that FFmpeg reads."""

import os
import sys
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Self
from urllib.parse import unquote

import av
from av.container import InputContainer
from av.stream import Disposition

from livesub.errors import LivesubError, UsageError
from livesub.gateway.feeds.byte_window import ByteWindow
from livesub.gateway.feeds.frame_reader import RESTARTABLE_FORMATS, FrameReader, OpenTrack
from livesub.gateway.feeds.network_reader import NetworkReader
from livesub.gateway.feeds.pcm import PcmChunk, convert_frames
from livesub.gateway.feeds.timestamp_synchronizer import TimestampSynchronizer

_LIVE_PROBE_US = 1_000_000

# Options are given before the format is known.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)

type MediaSource = str | BinaryIO | NetworkReader


class AudioDecoder:
    """Decodes an audio track of a path, a binary file, a `NetworkReader` or "-" (standard input).

    The constructor decodes the first frame, so it rejects unusable input. Reads block and are sequential.
    `close` is thread-safe, and does not close a file object passed as `source`.
    """

    def __init__(self, source: MediaSource, *, track: int | None = None, channel: int | None = None) -> None:
        self.name = _get_source_name(source)
        self._closed = False
        self._read_lock = threading.Lock()
        self._reader = reader = source if isinstance(source, NetworkReader) else None
        self._hint = ""
        self.lost_spans: list[tuple[float, float]] = []  # The seconds that could not be decoded, so far.
        with ExitStack() as stack:
            try:
                container, frames = self._open_frames(source, track, stack)
                duration_ms = max(container.duration or 0, 0) * 1000 // av.time_base or None
                self.start_s = None if container.start_time is None else container.start_time / av.time_base
                stack.callback(frames.close)
                first_frame = next(frames, None)
            except (av.FFmpegError, OSError) as error:
                raise self._create_error(error, self._hint) from None
            if first_frame is None:
                raise self._create_error("its audio track is empty or cannot be decoded", self._hint)
            channel_names = [entry.name for entry in first_frame.layout.channels]
            if channel is not None and not 1 <= channel <= len(channel_names):
                raise UsageError(
                    f"{self.name} has no channel {channel}: its track has {_format_choices(channel_names)}"
                )
            is_piped = not isinstance(source, str) and not source.seekable()
            self.live: bool = reader.live if reader and reader.live is not None else is_piped and duration_ms is None
            self.duration_ms: int | None = None if self.live else duration_ms
            # Frames without `channel`, as in a mono advertisement, become a gap.
            usable = (frame for frame in chain([first_frame], frames) if len(frame.layout.channels) >= (channel or 1))
            self._chunks = convert_frames(usable, channel)
            self._resources = stack.pop_all()

    def read_chunk(self) -> PcmChunk | None:
        """Return the next chunk, or None at the end of the input."""
        try:
            with self._read_lock:
                chunk = None if self._closed else next(self._chunks, None)
        except (av.FFmpegError, OSError) as error:
            raise self._create_error(error) from None
        finally:
            if self._closed:
                self.close()
        if not chunk and self._reader and self._reader.failure:
            raise self._create_error(self._reader.failure)
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        """Yield 16 kHz mono s16le, with gaps filled by silence."""
        synchronizer = TimestampSynchronizer(self.live, self.start_s)
        while chunk := self.read_chunk():
            yield from (pcm for pcm in synchronizer.align_chunk(chunk) if isinstance(pcm, bytes))

    def close(self) -> None:
        """Release the input. Freeing FFmpeg during a read is unsafe, so a read in progress releases it on return."""
        self._closed = True
        if self._read_lock.acquire(blocking=False):
            try:
                self._resources.close()
            finally:
                self._read_lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _resolve_source(self, source: MediaSource) -> Path | BinaryIO | NetworkReader:
        if not isinstance(source, str):
            return source
        if source == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("nothing is piped to standard input")
            # Unbuffered, so that a live pipe is decoded as it arrives.
            return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
        path = parse_media_path(source)
        if path.is_dir():
            raise self._create_error("it is a directory")
        if path.is_file() and path.stat().st_size == 0:
            raise self._create_error("the file is empty")
        return path

    def _open_container(
        self, file: Path | BinaryIO | NetworkReader | ByteWindow, format_name: str | None = None
    ) -> InputContainer:
        options = {"merge_pmt_versions": "1"}  # A track of an MPEG-TS keeps its stream when its PID changes.
        if isinstance(file, Path):
            return av.open(f"file:{file}", container_options=options)
        options["protocol_whitelist"] = "none"  # So a playlist in the input cannot make FFmpeg open another resource.
        if self._reader and self._reader.live:
            options["analyzeduration"] = str(_LIVE_PROBE_US)
        return av.open(file, "r", format_name, container_options=options)

    def _open_frames(
        self, source: MediaSource, track: int | None, stack: ExitStack
    ) -> tuple[InputContainer, Generator[av.AudioFrame]]:
        def open_track() -> OpenTrack:
            assert window
            with ExitStack() as on_error:
                restarted = on_error.enter_context(self._open_container(window, format_name))
                selected = self._select_track(restarted, track)
                on_error.pop_all()
            return restarted, selected

        file = self._resolve_source(source)
        window = None if isinstance(file, Path) or file.seekable() else ByteWindow(file)
        container = stack.enter_context(self._open_container(window or file))
        if source == "-" and "mp4" in (container.format.name):
            self._hint = " (an MP4 with its index at the end cannot be piped: give its path)"
        selected_track, format_name = self._select_track(container, track), container.format.name
        frame_reader = FrameReader(container, self._reader, file)
        self.lost_spans = frame_reader.lost_spans
        if format_name not in RESTARTABLE_FORMATS or (isinstance(file, Path) and not file.is_file()):
            return container, frame_reader.read_frames(container, selected_track)
        if window:
            return container, frame_reader.read_restarting(window, (container, selected_track), open_track)
        window = ByteWindow(stack.enter_context(file.open("rb")) if isinstance(file, Path) else file)
        window.rewind_to(0)
        return container, frame_reader.read_restarting(window, None, open_track)

    def _select_track(self, container: InputContainer, number: int | None) -> av.AudioStream:
        tracks = [track for track in container.streams.audio if track.cctx is not None]
        if not tracks:
            raise self._create_error("it has no audio track that can be decoded")
        if number is None:
            return max(tracks, key=lambda track: (track.cctx.channels > 0, Disposition.default in track.disposition))
        return tracks[get_track_index(self.name, number, [_describe_track(track) for track in tracks])]

    def _create_error(self, cause: Exception | str, hint: str = "") -> LivesubError:
        return create_read_error(self.name, (self._reader and self._reader.failure) or cause, hint)


def parse_media_path(source: str) -> Path:
    is_url = source.lower().startswith("file://") and not os.path.lexists(source)
    return Path(unquote(source[len("file://") :]) if is_url else source)


def create_read_error(name: str, cause: Exception | str, hint: str = "") -> LivesubError:
    """Describe `cause` without its exception message, which may contain a URL."""
    if isinstance(cause, LivesubError):
        return cause
    if isinstance(cause, TimeoutError):
        cause = "timed out waiting for audio"
    elif isinstance(cause, av.InvalidDataError | EOFError):
        cause = "it is empty, damaged or not in a known media format"
    elif isinstance(cause, Exception):
        cause = getattr(cause, "strerror", None) or type(cause).__name__
    return LivesubError(f"cannot read {name}: {cause}{hint}")


def get_track_index(name: str, number: int, descriptions: list[str]) -> int:
    """Convert a 1-based track `number` to an index, or raise an error that lists `descriptions`."""
    if not 1 <= number <= len(descriptions):
        raise UsageError(f"{name} has no audio track {number}: it has {_format_choices(descriptions)}")
    return number - 1


def _format_choices(descriptions: list[str]) -> str:
    """Number them from 1, without control characters or the surrogates that PyAV returns for non-UTF-8 metadata."""
    printable = ("".join(filter(str.isprintable, text[:60])) for text in descriptions)
    return ", ".join(f"{number} ({text})" for number, text in enumerate(printable, 1))


def _describe_track(track: av.AudioStream) -> str:
    return " ".join(filter(None, [track.language, track.cctx.codec.canonical_name, track.cctx.layout.name]))


def _get_source_name(source: MediaSource) -> str:
    if not isinstance(source, str):
        name = getattr(source, "name", None)
        return name if isinstance(name, str) else "the media"
    if source == "-":
        return "standard input"
    return source if source and source.isprintable() else repr(source)
