"""Structured concurrency: every task has an owner that cancels it, awaits it and receives its failure."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, NoReturn, Self

from livesub.runtime.error_logging import log_unhandled_error


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_concurrently[T](*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the other coroutines."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def wait_for_first[T](*awaitables: Awaitable[T]) -> T:
    """Return the result, or raise the exception, of the first awaitable to finish. Cancel the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_and_wait(tasks)


class TaskSet:
    """Background tasks whose failures are logged and passed to their owner.

    The owner either awaits `wait_for_failure`, or uses `async with`: the first failure then interrupts the block and
    is raised from it. Unlike `asyncio.TaskGroup`, leaving the block cancels the tasks and exceptions are not wrapped.
    """

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._failed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._owner: asyncio.Task[Any] | None = None
        self._owner_cancel_count = 0

    async def __aenter__(self) -> Self:
        self._owner = asyncio.current_task()
        self._owner_cancel_count = self._owner.cancelling() if self._owner else 0
        return self

    async def __aexit__(self, *_: object) -> None:
        owner, self._owner, failure = self._owner, None, self.failure
        if owner and failure and owner.uncancel() > self._owner_cancel_count:
            failure = asyncio.CancelledError()  # The owner was also cancelled from outside, which takes precedence.
        await self.cancel_tasks()
        if failure:
            raise failure

    def start_task[T](self, coroutine: Coroutine[Any, Any, T], *, isolated: bool = False) -> asyncio.Task[T]:
        """Run `coroutine` as a task. If `isolated`, its failure is logged but reaches only those who await it."""
        task = asyncio.create_task(coroutine, name=getattr(coroutine, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._handle_completion(task, isolated))
        return task

    async def wait_for_failure(self) -> NoReturn:
        """Raise the exception of the first task that fails."""
        while not self.failure:
            await self._failed.wait()
        raise self.failure

    async def cancel_tasks(self) -> None:
        await cancel_and_wait(self._tasks)

    def _handle_completion(self, task: asyncio.Task[Any], isolated: bool) -> None:
        self._tasks.discard(task)
        if task.cancelled() or not (error := task.exception()):
            return
        log_unhandled_error(error, f"background task {task.get_name()}")
        if not isolated and not self.failure:
            self.failure = error
            self._failed.set()
            if self._owner:
                self._owner.cancel()
