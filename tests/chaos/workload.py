"""The sessions under test, with their senders and subscribers."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

from nats.js import JetStreamContext

from livesub.bus.nats import connection
from livesub.client import Client, Commit, Plan
from livesub.runtime.tasks import TaskSet
from livesub.subtitles.formats import get_commit_fields
from tests.chaos.nats_cluster import NatsCluster
from tests.chaos.realtime_sender import RealtimeSender
from tests.chaos.replicas import Replica
from tests.chaos.subscribers import TRANSPORTS, Subscriber

TIMEOUT_S = 40


class InvariantError(Exception):
    """A documented guarantee was violated."""


class Workload:
    def __init__(self, jetstream: JetStreamContext | None, tasks: TaskSet) -> None:
        self.jetstream, self._tasks = jetstream, tasks
        self._client_tasks: list[asyncio.Task[None]] = []
        self.subscribers: list[Subscriber] = []
        self.sender = RealtimeSender()

    async def start_sessions(self, plans: list[Plan], replicas: dict[str, list[Replica]], pcm: bytes) -> None:
        gateways, publishers = replicas["gateway"], replicas["publisher"]
        self._publishers = publishers
        for plan, gateway in zip(plans, itertools.cycle(gateways)):
            async with Client(gateway.grpc) as client:
                await client.create(plan)
        self.sender = sender = RealtimeSender()
        for plan in plans:
            send_input = (
                sender.send_words(plan.id, self.jetstream)
                if plan.timed_words
                else sender.send_audio(plan.id, gateways, pcm)
            )
            self._client_tasks.append(self._tasks.start_task(send_input))
            self.subscribers += [
                Subscriber(plan.id, lang, transport, publishers) for lang in plan.to for transport in TRANSPORTS
            ]
        self._client_tasks += [self._tasks.start_task(subscriber.collect_commits()) for subscriber in self.subscribers]

    async def wait_for_new_text(self) -> float:
        """Wait until every subscriber has text for input sent after this call. Return the elapsed seconds."""
        started_at, now_ms = time.monotonic(), self.sender.now_ms
        while lagging_names := [
            subscriber.name for subscriber in self.subscribers if subscriber.latest_audio_ms <= now_ms
        ]:
            if time.monotonic() - started_at > TIMEOUT_S:
                raise InvariantError(f"no text for {TIMEOUT_S} s at {', '.join(lagging_names)}")
            await asyncio.sleep(0.02)
        return time.monotonic() - started_at

    async def finish_sessions(self, end_ms: int, is_store_whole: bool = True) -> dict[tuple[str, str], list[Commit]]:
        """End the input at `end_ms`, verify that each subscriber received exactly its log, and return the logs."""
        self.sender.end_ms = end_ms
        async with asyncio.timeout(TIMEOUT_S + (end_ms - self.sender.now_ms) / 1000):
            await asyncio.gather(*self._client_tasks)
        logs = {}
        async with Client(*(publisher.grpc for publisher in self._publishers)) as client:
            for subscriber in self.subscribers:
                if (key := (subscriber.session_id, subscriber.lang)) not in logs:
                    stored = [commit async for commit in client.subscribe(*key, from_seq=int(is_store_whole))]
                    logs[key] = subscriber.commits[: stored[0].seq - 1] + stored
                if list(map(get_commit_fields, subscriber.commits)) != list(map(get_commit_fields, logs[key])):
                    raise InvariantError(f"{subscriber.name} received commits that differ from its log")
        return logs


@contextlib.asynccontextmanager
async def open_workload(cluster: NatsCluster) -> AsyncIterator[Workload]:
    client = await connection.connect_client(",".join(cluster.urls))
    try:
        async with TaskSet() as tasks:
            yield Workload(client.jetstream(), tasks)
    finally:
        await client.close()
