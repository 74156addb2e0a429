"""Sends captions to a sink in order and at most once, retrying each until it expires."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from livesub.bus.commits import follow_commits, get_next_seq
from livesub.config.plans import CaptionOutput
from livesub.errors import UnavailableError
from livesub.outputs.captions.caption_sink import Caption, CaptionSink
from livesub.outputs.captions.http_sinks import YouTubeSink, ZoomSink
from livesub.outputs.captions.obs_sink import ObsSink
from livesub.outputs.output_context import OutputContext
from livesub.runtime.retry import Backoff
from livesub.runtime.tasks import run_concurrently
from livesub.v1.messages_pb2 import Commit

log = logging.getLogger(__name__)

SINK_CLASSES: dict[str, type[CaptionSink]] = {"youtube": YouTubeSink, "zoom": ZoomSink, "obs": ObsSink}
MAX_PENDING_CAPTIONS = 1000
SEND_TIMEOUT_S = 5.0
INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.1, 2.0


async def deliver_captions(context: OutputContext, spec: CaptionOutput) -> None:
    """Send new commits only, or resume from the previous owner's `next_unsent_seq`."""
    first_seq = context.next_unsent_seq or await get_next_seq(context.bus, context.session_id, spec.lang)
    await context.store_next_unsent_seq(first_seq)
    async with (
        aclosing(SINK_CLASSES[spec.kind](spec, context.restrictions)) as sink,
        aclosing(follow_commits(context.bus, context.session_id, spec.lang, first_seq)) as commits,
    ):
        queue = _CaptionQueue(context, sink)
        await run_concurrently(queue.enqueue_captions(commits), queue.send_captions())


class _CaptionQueue:
    def __init__(self, context: OutputContext, sink: CaptionSink) -> None:
        self._context, self._sink = context, sink
        self._pending: deque[Caption] = deque()
        self._changed = asyncio.Event()
        self._input_ended = False
        self._error_message = ""
        self._dropped_count = 0  # Since the last successful attempt.

    async def enqueue_captions(self, commits: AsyncGenerator[Commit]) -> None:
        async def apply_clears() -> AsyncGenerator[Commit]:
            async for commit in commits:
                if commit.clear:
                    self._pending.clear()  # Text that the operator cleared must not be sent afterwards.
                yield commit

        async with aclosing(self._sink.generate_captions(apply_clears())) as captions:
            async for caption in captions:
                self._pending.append(caption)
                self._drop_expired_captions()
                self._changed.set()
        self._input_ended = True
        self._changed.set()

    async def send_captions(self) -> None:
        await self._attempt_send()  # Connects even if no caption is due, to report a wrong password early.
        backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
        while self._pending or not self._input_ended:
            wait_s = self._pending[0].due_at - time.monotonic() if self._pending else None
            if wait_s is None or wait_s > 0:
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), wait_s)
            elif await self._attempt_send():
                backoff.reset()
            else:
                await asyncio.sleep(backoff.get_next_delay())
                self._drop_expired_captions()
                self._report_status()

    async def _attempt_send(self) -> bool:
        """Connect, send the first caption if it is due, and return whether that succeeded."""
        caption = self._pending[0] if self._pending and self._pending[0].due_at <= time.monotonic() else None
        if caption:  # Stored before sending, so that a crash can lose the caption but cannot repeat it.
            await self._context.store_next_unsent_seq(caption.next_seq)
        try:
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await self._sink.connect()
                # The caption may be cleared or dropped during any await.
                if caption and self._pending and self._pending[0] is caption:
                    await self._sink.send_caption(caption)
                    if self._pending and self._pending[0] is caption:
                        self._pending.popleft()
            self._error_message = ""
        except TimeoutError:
            self._error_message = f"{self._sink.name} did not answer in {SEND_TIMEOUT_S:g} s"
        except UnavailableError as error:
            self._error_message = str(error)
        self._report_status()
        return not self._error_message

    def _report_status(self) -> None:
        if self._dropped_count and not self._error_message:
            log.warning("%s accepts captions again, after %d were dropped", self._sink.name, self._dropped_count)
            self._dropped_count = 0
        suffix = f" (captions dropped: {self._dropped_count})" if self._dropped_count else ""
        self._context.report_error(self._error_message + suffix)

    def _drop_expired_captions(self) -> None:
        min_due_at = time.monotonic() - self._sink.caption_ttl_s
        while self._pending and (len(self._pending) > MAX_PENDING_CAPTIONS or self._pending[0].due_at < min_due_at):
            self._pending.popleft()
            self._dropped_count += 1
