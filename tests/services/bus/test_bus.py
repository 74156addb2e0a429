"""The contract of the bus, tested in memory, on SQLite and on a real NATS server."""

import asyncio
import os
import sys
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import pytest

from livesub.app.service_container import open_bus
from livesub.bus import subjects
from livesub.bus.memory import MemoryBus
from livesub.bus.nats.bus import NatsBus
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.config.settings import Settings
from livesub.errors import ConflictError, LivesubError, UnavailableError, UsageError
from livesub.v1.messages_pb2 import AudioChunk, Commit, Word
from tests.chaos.nats_cluster import run_nats_cluster
from tests.support.processes import find_free_port

LOG = subjects.get_commit_log("talk", "de")


async def read_messages(bus, log, count):
    messages = []
    async with aclosing(bus.read_log(log)) as batches:
        while len(messages) < count:
            messages += [entry.message for entry in await anext(batches)]
    return messages


async def test_early_and_late_readers_receive_log_in_order(bus):
    early_reader = asyncio.create_task(read_messages(bus, LOG, 300))
    for seq in range(300):
        await bus.append_message(LOG, Commit(seq=seq))
        await bus.append_message(subjects.get_commit_log("talk", "fr"), Commit(seq=999))
    for messages in (await early_reader, await read_messages(bus, LOG, 300)):
        assert [message.seq for message in messages] == list(range(300))


@pytest.mark.slow
async def test_slow_reader_receives_entire_backlog(bus):
    for seq in range(2500):
        await bus.append_message(LOG, Commit(seq=seq, text="x" * 5000))
    received = []
    async with aclosing(bus.read_log(LOG)) as batches:
        while len(received) < 2500:
            received += [entry.message.seq for entry in await anext(batches)]
            await asyncio.sleep(0.05)
    assert received == list(range(2500))


async def test_only_one_concurrent_writer_succeeds(bus):
    position = await bus.append_message(LOG, Commit(seq=1), after=0)
    appends = [bus.append_message(LOG, Commit(seq=2), after=position) for _ in range(4)]
    results = await asyncio.gather(*appends, return_exceptions=True)
    assert sum(isinstance(result, ConflictError) for result in results) == 3
    assert (await bus.get_last_entry(LOG)).position in results


@pytest.mark.slow
async def test_only_one_concurrent_writer_succeeds_in_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    async with run_nats_cluster(tmp_path, 3) as cluster, open_bus(Settings.validate_values(cluster.settings)) as bus:
        position = 0
        for seq in range(30):
            appends = [bus.append_message(LOG, Commit(seq=seq), after=position) for _ in range(4)]
            results = await asyncio.gather(*appends, return_exceptions=True)
            (position,) = [result for result in results if not isinstance(result, ConflictError)]
        assert [commit.seq for commit in await read_messages(bus, LOG, 30)] == list(range(30))


async def test_deleted_log_is_empty(bus):
    await bus.append_message(LOG, Commit(seq=1))
    await bus.delete_log(LOG)
    assert await bus.get_last_entry(LOG) is None


async def test_oversized_message_is_rejected_and_bus_stays_usable(bus):
    with pytest.raises(LivesubError, match="over the limit"):
        await bus.append_message(subjects.get_audio_log("talk"), AudioChunk(pcm=bytes(2**20)))
    assert await bus.append_message(LOG, Commit())


def create_spelling_handler(prefix):
    async def spell_word(word):
        for letter in word.text:
            yield Word(text=prefix + letter)

    return spell_word


async def call_speller(bus, affinity=""):
    return [word.text async for word in bus.call_streaming("speller", Word(text="xy"), Word, affinity)]


@pytest.fixture(params=["local", "remote"])
async def server(request, bus):
    """The bus that registers the handler: the caller's connection, or a second one."""
    if request.param == "local" or not bus.url:
        yield bus
    else:
        async with open_bus(Settings(nats=bus.url)) as other:
            yield other


async def test_call_streams_replies(bus, server):
    await server.register_handler("speller", Word, create_spelling_handler("a"))
    assert await call_speller(bus) == ["ax", "ay"]


async def test_calls_are_balanced_unless_they_share_an_affinity(nats_server):
    settings = Settings(nats=nats_server)
    async with open_bus(settings) as first, open_bus(settings) as second:
        await second.register_handler("speller", Word, create_spelling_handler("b"))
        assert await call_speller(first) == ["bx", "by"]
        await first.register_handler("speller", Word, create_spelling_handler("a"))
        assert {(await call_speller(first))[0] for _ in range(60)} == {"ax", "bx"}
        assert len({(await call_speller(first, "talk"))[0] for _ in range(20)}) == 1


async def test_closing_call_cancels_handler(bus, server):
    stopped = asyncio.Event()

    async def reply_forever(_):
        try:
            while True:
                yield Word()
                await asyncio.sleep(0.001)
        finally:
            stopped.set()

    await server.register_handler("endless", Word, reply_forever)
    async with aclosing(bus.call_streaming("endless", Word(), Word)) as replies:
        await anext(replies)
    assert await asyncio.wait_for(stopped.wait(), 10)


@pytest.mark.parametrize(("raised_type", "expected_type"), [(UsageError, UsageError), (KeyError, LivesubError)])
async def test_handler_errors_reach_caller(bus, server, raised_type, expected_type):
    async def raise_error(_):
        yield Word()
        raise raised_type("the cause")

    await server.register_handler("failing", Word, raise_error)
    with pytest.raises(expected_type, match="the cause" if raised_type is expected_type else "failed: KeyError$"):
        await bus.call_unary("failing", Word(), Word)
    with pytest.raises(UnavailableError, match="no absent service"):
        await bus.call_unary("absent", Word(), Word)


@pytest.mark.parametrize("name", ["a.b", "*", ">", "a b", "", "../x", "x" * 65, "a\n"])
def test_invalid_session_id_is_rejected(name):
    with pytest.raises(UsageError):
        subjects.get_audio_log(name)


@pytest.mark.slow
async def test_call_fails_when_server_disconnects(nats_server):
    caller, server = await NatsBus.connect(nats_server), await NatsBus.connect(nats_server)

    async def block_after_reply(_):
        yield Word()
        await asyncio.Event().wait()

    await server.register_handler("blocking", Word, block_after_reply)
    replies = caller.call_streaming("blocking", Word(), Word)
    await anext(replies)
    await server._client.close()
    with pytest.raises(UnavailableError, match="stopped answering"):
        await anext(replies)
    await asyncio.gather(caller.close(), server.close())


async def test_connection_error_reports_cause_without_password():
    port = find_free_port()
    with pytest.raises(UnavailableError, match=f"cannot reach NATS at 127.0.0.1:{port}") as error:
        await NatsBus.connect(f"nats://user:secret@127.0.0.1:{port}")
    assert "secret" not in str(error.value)
    with run_local_nats_server(jetstream=False) as url, pytest.raises(UnavailableError, match="JetStream"):
        await NatsBus.connect(url)


async def test_memory_bus_evicts_least_recently_written_log(monkeypatch):
    monkeypatch.setitem(subjects.RETENTION, "commit", replace(subjects.RETENTION["commit"], max_total_bytes=250))
    bus = MemoryBus()
    for session_id in "abac":
        await bus.append_message(subjects.get_commit_log(session_id, "de"), Commit(text="x" * 70))
    assert await bus.list_session_ids("commit") == ["a", "c"]


async def test_lease_renewal_failure_aborts_open_calls_and_fails_bus(nats_server, monkeypatch):
    async def block_after_reply(_):
        yield Word()
        await asyncio.Event().wait()

    async def raise_error():
        raise RuntimeError("renewal failed")

    settings = Settings(nats=nats_server)
    async with open_bus(settings) as caller, open_bus(settings) as server:
        await server.register_handler("blocking", Word, block_after_reply)
        replies = caller.call_streaming("blocking", Word(), Word)
        await anext(replies)
        monkeypatch.setattr(caller._calls.leases, "renew_after_interval", raise_error)
        with pytest.raises(RuntimeError, match="renewal failed"):
            await caller.tasks.wait_for_failure()
        with pytest.raises(UnavailableError, match="stopped answering"):
            await anext(replies)
        with pytest.raises(UnavailableError, match="connection to NATS is lost"):
            await caller.call_unary("blocking", Word(), Word)
