"""The `Session` record on the bus: load, update and watch."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.bus.session_watch import watch_updates
from livesub.errors import NotFoundError
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Session


async def load_session(bus: Bus, session_id: str) -> Session:
    return _require_session(await bus.get_last_entry(subjects.get_session_log(session_id)), session_id).message


async def update_session(bus: Bus, session_id: str, edit: Callable[[Session], None]) -> None:
    """Modify the stored session with `edit`, which is called again if a concurrent update conflicts."""

    async def apply_edit(stored: Session | None) -> Session:
        edit(session := _require_session(stored, session_id))
        session.revision += 1
        return session

    await FencedLog(bus, subjects.get_session_log(session_id)).compare_and_append(apply_edit)


@contextlib.asynccontextmanager
async def apply_session_updates(
    bus: Bus, session: Session, apply_update: Callable[[Session], Awaitable[None]]
) -> AsyncIterator[None]:
    """Call `apply_update` with `session`, then with each update during the block. A failure interrupts the block."""

    async def follow_updates() -> None:
        async with contextlib.aclosing(watch_updates(bus, session)) as updates:
            async for update in updates:
                await apply_update(update)

    await apply_update(session)
    async with TaskSet() as tasks:
        tasks.start_task(follow_updates())
        yield


def _require_session[T](stored: T | None, session_id: str) -> T:
    if stored is None:
        raise NotFoundError(f"there is no session {session_id}")
    return stored
