import pytest

from livesub.bus import subjects
from livesub.bus.fenced_log import FencedLog
from livesub.errors import ConflictError
from livesub.v1.messages_pb2 import Commit

LOG = subjects.get_commit_log("talk", "de")


async def build_next_commit(last):
    return Commit(seq=last.seq + 1 if last else 1)


async def test_new_writer_fences_out_previous_writer(bus):
    previous, current = FencedLog(bus, LOG), FencedLog(bus, LOG)
    await previous.append_message(Commit(seq=1))
    assert await current.compare_and_append(build_next_commit) == Commit(seq=2)
    with pytest.raises(ConflictError):
        await previous.append_message(Commit(seq=2))
    await current.append_message(Commit(seq=3))
    last = await bus.get_last_entry(LOG)
    assert (last.message.seq, last.position) == (3, current.position)


async def test_message_is_rebuilt_after_concurrent_append(bus):
    async def build_during_race(last):
        if last is None:
            await bus.append_message(LOG, Commit(seq=7))
        return await build_next_commit(last)

    assert await FencedLog(bus, LOG).compare_and_append(build_during_race) == Commit(seq=8)
    assert (await bus.get_last_entry(LOG)).message.seq == 8


async def test_nothing_is_appended_if_builder_returns_none(bus):
    async def build_nothing(_):
        return None

    assert await FencedLog(bus, LOG).compare_and_append(build_nothing) is None
    assert await bus.get_last_entry(LOG) is None
