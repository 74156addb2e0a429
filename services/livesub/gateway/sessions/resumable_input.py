"""Input that survives its sender's reconnection. Only the latest sender is read."""

import asyncio
import contextlib

from livesub.errors import LivesubError
from livesub.gateway.sessions.running_session import InputProducer, RunningSession
from livesub.runtime.tasks import cancel_and_wait

RECONNECT_TIMEOUT_S = 30


class SenderLostError(Exception):
    """Raised by a producer to keep the session open for the next sender."""


async def wait_for_sender[T](sender: asyncio.Future[T], timeout_s: float) -> T:
    """Return the result of `sender`, or cancel it and raise after `timeout_s`."""
    try:
        return await asyncio.wait_for(sender, timeout_s)
    except TimeoutError:
        raise LivesubError(f"input timeout: no audio came in {timeout_s} s") from None


class ResumableInput:
    def __init__(self) -> None:
        self._senders = asyncio.Queue[tuple[InputProducer, asyncio.Event]]()

    def add_sender(self, producer: InputProducer) -> asyncio.Event:
        """Queue `producer`. Return an event that is set when it is lost or replaced."""
        self._senders.put_nowait((producer, dropped := asyncio.Event()))
        return dropped

    async def send_input(self, running: RunningSession) -> None:
        producer, dropped = await self._senders.get()
        while True:
            send_task = asyncio.ensure_future(producer(running))
            next_sender = asyncio.create_task(self._senders.get())
            try:
                await asyncio.wait([send_task, next_sender], return_when=asyncio.FIRST_COMPLETED)
                if send_task.done():
                    with contextlib.suppress(SenderLostError):
                        send_task.result()
                        return
                async with running.send_lock:
                    send_task.cancel()
                dropped.set()
                producer, dropped = await wait_for_sender(next_sender, RECONNECT_TIMEOUT_S)
            finally:
                await cancel_and_wait([send_task, next_sender])
