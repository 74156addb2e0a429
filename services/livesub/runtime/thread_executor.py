"""Execution of blocking work outside the event loop."""

import asyncio
import atexit
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

EXIT_TIMEOUT_S = 60  # For a model that has hung.

type _Job = tuple[Future[Any], Callable[[], Any]]


class ThreadExecutor:
    """One daemon thread that runs jobs in submission order.

    Interpreter exit waits for the pending jobs, because native code aborts if Python shuts down during a call.
    `may_hang` disables that wait, for jobs such as downloads and reads that can block indefinitely.
    """

    def __init__(self, name: str, may_hang: bool = False) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        threading.Thread(target=_run_jobs, args=(self._jobs,), name=name, daemon=True).start()
        self.close = weakref.finalize(self, self._jobs.put, None)  # Ends the thread after the pending jobs.
        self.close.atexit = False
        if not may_hang:
            _awaited_at_exit.add(self)

    def submit_job[R](self, job: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        self._jobs.put((future, job))
        return future

    async def run_job[R](self, job: Callable[[], R]) -> R:
        return await asyncio.wrap_future(self.submit_job(job))


_awaited_at_exit: weakref.WeakSet[ThreadExecutor] = weakref.WeakSet()


@atexit.register
def _wait_for_pending_jobs() -> None:
    for executor in list(_awaited_at_exit):
        wait([executor.submit_job(lambda: None)], EXIT_TIMEOUT_S)


def _run_jobs(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while item := jobs.get():
        future, job = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        del item, future, job  # An idle thread must not hold a reference to a model.


class Batcher[T, R]:
    """Dynamic batching: the items submitted while one batch runs form the next batch."""

    def __init__(
        self, process_batch: Callable[[list[T]], Sequence[R]], executor: ThreadExecutor, max_batch_size: int
    ) -> None:
        self._process_batch, self._executor, self._max_batch_size = process_batch, executor, max_batch_size
        self._pending: list[tuple[T, asyncio.Future[R]]] = []
        self._drain_task: asyncio.Task[None] | None = None

    async def submit_item(self, item: T) -> R:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        if not self._drain_task or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        return await future

    async def _drain_queue(self) -> None:
        while pending := [(item, future) for item, future in self._pending if not future.cancelled()]:
            batch, self._pending = pending[: self._max_batch_size], pending[self._max_batch_size :]
            await self._run_batch(batch)
            await asyncio.sleep(0)  # Lets the callers of this batch submit to the next one.

    async def _run_batch(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        """Resolve the futures of `batch`. Any exception goes to them, so the drain task never fails."""
        try:
            results = await self._executor.run_job(lambda: self._process_batch([item for item, _ in batch]))
            for (_, future), result in list(zip(batch, results, strict=True)):
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
