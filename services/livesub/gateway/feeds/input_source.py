"""Reads a file, a URL or standard input, and sends its audio or timed words to a session."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, BinaryIO, Protocol, Self

from livesub.errors import LivesubError, UsageError
from livesub.gateway.feeds.audio_decoder import AudioDecoder
from livesub.gateway.feeds.feed_url import FeedUrl
from livesub.gateway.feeds.network_feed import NetworkFeed
from livesub.gateway.feeds.pcm import PcmChunk
from livesub.gateway.feeds.timed_text import is_timed_text, read_timed_text
from livesub.gateway.feeds.timestamp_synchronizer import TimestampSynchronizer, generate_silence
from livesub.runtime.retry import Backoff
from livesub.runtime.tasks import cancel_and_wait
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Word

log = logging.getLogger(__name__)

MAX_TOLERATED_LOSS_S, MAX_LISTED_SPANS = 0.5, 10
INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.25, 5.0
BACKOFF_RESET_S = 5.0  # A connection that lasted this long resets the back-off.
MIN_OUTAGE_S = 0.5  # A timestamp discontinuity after this long without audio is an outage, even if not yet a stall.
SENTENCE_END_SILENCE_S = 3.0  # Enough for a sentence-ending pause and the rest of its chunk.
STALL_CHECK_INTERVAL_S = 0.2

_UNRESTRICTED = AccessRestrictions()


class InputSink(Protocol):
    async def send_audio(self, pcm: bytes) -> None: ...
    async def send_words(self, words: Iterable[Word]) -> None: ...
    async def record_timestamp(self, pts: int) -> None: ...


class InputSource:
    def __init__(self, report_error: Callable[[str], None]) -> None:
        self.name, self.is_audio, self.live = "timed words", False, False
        self._report_error, self._error_message = report_error, ""
        self._words: list[Word] = []
        self._decoder: AudioDecoder | None = None
        self._feed: NetworkFeed | None = None
        self._scheduler: _AudioScheduler | None = None
        self._executor = ThreadExecutor("media", may_hang=True)

    @classmethod
    async def open_source(
        cls,
        source: str | BinaryIO | list[Word],
        *,
        track: int | None = None,
        channel: int | None = None,
        restrictions: AccessRestrictions = _UNRESTRICTED,
        report_error: Callable[[str], None] = lambda _: None,
        defer_connect: bool = False,
    ) -> Self:
        """Open `source`, so that an unreadable input fails before any model loads.

        With `defer_connect`, a stream's URL is only validated, and `send_input` connects.
        `report_error` receives a live feed's current error, and "" when it recovers.
        """
        self = cls(report_error)
        try:
            if isinstance(source, list):
                self._words = source
            elif isinstance(source, str) and (url := FeedUrl.parse_source(source, restrictions)):
                self._feed = feed = NetworkFeed(url, restrictions, track, channel)
                self.name, self.is_audio, self.live = url.name, True, True
                if not (defer_connect and feed.is_stream):
                    self._report_listening(feed)
                    self._decoder = await self._executor.run_job(feed.connect)
                    self.live = self._decoder.live
            elif isinstance(source, str) and is_timed_text(source):
                self.name, self._words = source, await self._executor.run_job(lambda: read_timed_text(Path(source)))
            else:
                self._decoder = await self._executor.run_job(lambda: AudioDecoder(source, track=track, channel=channel))
                self.name, self.is_audio, self.live = self._decoder.name, True, self._decoder.live
        except BaseException:
            self.close()
            raise
        return self

    async def send_input(self, sink: InputSink) -> None:
        """Send the whole input to `sink`. A stream reconnects until it is cancelled."""
        if not self.is_audio:
            await sink.send_words(self._words)
            return
        synchronizer = TimestampSynchronizer(self.live, self._decoder.start_s if self._decoder else None)
        self._scheduler = _AudioScheduler(sink, synchronizer, fills_outages=self.live and bool(self._feed))
        if self._feed:
            await self._send_feed(self._feed, self._scheduler)
        elif self._decoder and (error := await self._send_decoded_audio(self._decoder, self._scheduler)):
            raise error

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        if self._decoder:
            self._decoder.close()
        self._executor.close()

    async def _send_feed(self, feed: NetworkFeed, scheduler: _AudioScheduler) -> None:
        """Send the audio of consecutive connections. Only a live feed is retried after an error."""
        backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        self._report_listening(feed)
        while True:
            started_at = time.monotonic()
            result = self._decoder or await self._try_job(feed.connect)
            if isinstance(result, AudioDecoder):
                self._decoder = result
                error = await self._send_decoded_audio(result, scheduler)
                if time.monotonic() - started_at > BACKOFF_RESET_S:
                    backoff.reset()
                result.close()
            else:
                error = result
            self._decoder = None
            feed.disconnect()
            reader = feed.reader
            if error and not self.live:
                raise error
            if reader and reader.is_last and (reader.live or not error):
                return
            if error or not (reader and reader.is_continued):
                self._set_error(f"{error or f'{self.name} stopped sending'}; trying again")
                delay_s = backoff.get_next_delay()
                # A sender that disconnected from a listener may reconnect immediately.
                await self._await_filling_stalls(asyncio.sleep(0 if feed.url.is_listener and not error else delay_s))

    async def _send_decoded_audio(self, decoder: AudioDecoder, scheduler: _AudioScheduler) -> LivesubError | None:
        """Send all of `decoder`'s audio. A decoder error is returned; a sink error is raised."""
        while result := await self._try_job(lambda: _read_chunks(decoder)):
            if isinstance(result, LivesubError):
                return result
            self._set_error("")
            await scheduler.send_chunks(result)
            if self.live:
                decoder.lost_spans.clear()
        return None if self.live else self._report_lost_audio(decoder.lost_spans)

    def _report_lost_audio(self, spans: list[tuple[float, float]]) -> LivesubError | None:
        times = ", ".join(f"{start_s:.1f} s to {end_s:.1f} s" for start_s, end_s in spans[:MAX_LISTED_SPANS])
        more = f" and {len(spans) - MAX_LISTED_SPANS} later spans" if len(spans) > MAX_LISTED_SPANS else ""
        message = f"{self.name} is damaged or truncated: {times}{more} could not be decoded"
        if sum(end_s - start_s for start_s, end_s in spans) > MAX_TOLERATED_LOSS_S:
            return LivesubError(message)
        if spans:
            log.warning("%s", message)
        return None

    async def _try_job[T](self, job: Callable[[], T]) -> T | LivesubError:
        def catch_error() -> T | LivesubError:
            try:
                return job()
            except LivesubError as error:
                return error

        return await self._await_filling_stalls(self._executor.run_job(catch_error))

    async def _await_filling_stalls[T](self, operation: Coroutine[Any, Any, T]) -> T:
        """Await `operation`. While a live feed is stalled, send silence to end the sentence and advance the clock."""
        if not (self.live and self._feed and self._scheduler):
            return await operation
        task = asyncio.create_task(operation)
        try:
            while not (await asyncio.wait([task], timeout=STALL_CHECK_INTERVAL_S))[0]:
                if await self._scheduler.fill_stall(self._feed.stall_timeout_s) and not self._error_message:
                    self._set_error(f"no audio is coming from {self.name}")
            return task.result()
        finally:
            await cancel_and_wait([task])

    def _report_listening(self, feed: NetworkFeed) -> None:
        if feed.url.is_listener and not self._decoder and not self._error_message:
            self._set_error(f"waiting for a sender on {self.name}")

    def _set_error(self, message: str) -> None:
        if message != self._error_message:
            self._error_message = message
            self._report_error(message)


async def open_client_source(source: str | BinaryIO, **options: Any) -> InputSource:
    """Open an input that a client supplied. Any error is raised as a `UsageError`, not as a server error."""
    try:
        return await InputSource.open_source(source, **options)
    except LivesubError as error:
        raise error if isinstance(error, UsageError) else UsageError(str(error)) from None


class _AudioScheduler:
    """Sends PCM chunks to a sink at the offsets that their timestamps specify."""

    def __init__(self, sink: InputSink, synchronizer: TimestampSynchronizer, fills_outages: bool) -> None:
        self._sink, self._synchronizer, self._fills_outages = sink, synchronizer, fills_outages
        self._first_received_at = self._last_received_at = math.inf
        self._sent_s = self._filled_s = 0.0  # All audio sent; the silence sent since the latest chunk.

    async def send_chunks(self, chunks: list[PcmChunk]) -> None:
        self._first_received_at = min(self._first_received_at, time.monotonic())
        for chunk in chunks:
            for pcm_or_pts in self._synchronizer.align_chunk(chunk):
                if isinstance(pcm_or_pts, bytes):
                    await self._send_pcm([pcm_or_pts])
                    continue
                if self._fills_outages and time.monotonic() - self._last_received_at > MIN_OUTAGE_S:
                    await self._send_pcm(generate_silence(self._get_missing_s()))
                await self._sink.record_timestamp(pcm_or_pts)
        self._last_received_at, self._filled_s = time.monotonic(), 0.0

    async def fill_stall(self, stall_timeout_s: float) -> bool:
        """After `stall_timeout_s` without audio, send silence up to the present and return True."""
        if stalled := time.monotonic() - self._last_received_at > stall_timeout_s:
            missing_s = self._get_missing_s()
            self._filled_s += missing_s
            await self._send_pcm(self._synchronizer.insert_silence(missing_s))
        return stalled

    def _get_missing_s(self) -> float:
        """Return how far the sink is behind the wall clock, but at least enough to end a sentence."""
        now = time.monotonic()
        pause_s = min(now - self._last_received_at, SENTENCE_END_SILENCE_S)
        return max(now - self._first_received_at - self._sent_s, pause_s - self._filled_s, 0)

    async def _send_pcm(self, blocks: Iterable[bytes]) -> None:
        for pcm in blocks:
            self._sent_s += PcmChunk(pcm).duration_s
            await self._sink.send_audio(pcm)


def _read_chunks(decoder: AudioDecoder) -> list[PcmChunk]:
    """Read one second of a recording, to reduce thread switches, or one chunk of any other input."""
    chunks, duration_s = [], 0.0
    while duration_s < 1 and (chunk := decoder.read_chunk()):
        chunks.append(chunk)
        duration_s += chunk.duration_s if decoder.duration_ms else 1
    return chunks
