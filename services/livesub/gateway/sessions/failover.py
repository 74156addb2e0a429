"""Session ownership, and the search for sessions whose owner has died or stopped.

While a session runs, the last entry of its owner log names the holder of a lease.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.errors import LivesubError, NotFoundError
from livesub.runtime.tasks import run_concurrently
from livesub.v1.messages_pb2 import Owner

POLL_INTERVAL_S = 0.3

type OwnershipCheck = Callable[[], Awaitable[None]]  # Returns only while this gateway owns the session.


class OwnershipLostError(LivesubError):
    def __init__(self) -> None:
        super().__init__("another gateway has acquired ownership of the session")


class Ownership:
    """`previous_owner_position` is the position of the previous owner's entry, or 0 for a new session."""

    def __init__(self, bus: Bus, session_id: str, previous_owner_position: int = 0) -> None:
        self._bus, self._log = bus, subjects.get_owner_log(session_id)
        self.previous_owner_position = previous_owner_position
        self._writer = FencedLog(bus, self._log, previous_owner_position)

    async def acquire_ownership(self) -> None:
        await self._writer.append_message(Owner(holder=self._bus.holder))

    async def release_ownership(self) -> None:
        self._writer.position = 0
        await self._bus.delete_log(self._log)

    async def is_owner(self) -> bool:
        """Also true before acquisition and after release, when no other gateway can resume the session."""
        if not (position := self._writer.position):
            return True
        entry = await self._bus.get_last_entry(self._log)
        return not self._writer.position or (entry is not None and entry.position == position)

    async def wait_for_new_owner(self) -> None:
        async with contextlib.aclosing(self._bus.read_log(self._log, self._writer.position)) as batches:
            await anext(batches)


async def resume_orphaned_sessions(
    bus: Bus, can_resume: Callable[[str], bool], resume_session: Callable[[str, int], Awaitable[object]]
) -> None:
    """Poll until cancelled. `resume_session(session_id, previous_owner_position)` may lose to another gateway."""
    holders: dict[str, str] = {}  # By session id. The owner log is not read again while its holder is alive.

    def is_orphaned(session_id: str) -> bool:
        holder = holders.get(session_id, bus.holder)
        return holder == bus.holder or not bus.is_holder_alive(holder)

    async def check_session(session_id: str) -> None:
        with contextlib.suppress(LivesubError):
            if owner := await bus.get_last_entry(subjects.get_owner_log(session_id)):
                holders[session_id] = owner.message.holder
                if can_resume(session_id) and is_orphaned(session_id):
                    try:
                        await resume_session(session_id, owner.position)
                    except NotFoundError:  # Its owner died before the session had started.
                        await Ownership(bus, session_id, owner.position).acquire_ownership()
                        await bus.delete_session(session_id)

    while True:
        with contextlib.suppress(LivesubError):
            session_ids = list(filter(can_resume, await bus.list_session_ids("owner")))
            holders = {session_id: holders[session_id] for session_id in holders.keys() & session_ids}
            await run_concurrently(*map(check_session, filter(is_orphaned, session_ids)))
        await asyncio.sleep(POLL_INTERVAL_S)
