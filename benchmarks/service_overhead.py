"""The overhead of the bus and the services, with scripted models on each back end of the bus."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
import wave
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import psutil
import uvloop

from benchmarks.common import SCRIPTED_TEXT, format_percentiles
from livesub import Livesub
from livesub.app.server import ALL_SERVICES, GIL_SWITCH_INTERVAL_S, Server
from livesub.app.service_container import WORKER_SERVICES
from livesub.bus.nats.local_server import run_local_nats_server
from livesub.v1.api_pb2 import SubscribeRequest, TranslateRequest
from livesub.v1.api_pb2_grpc import GatewayStub, PublisherStub
from livesub.v1.messages_pb2 import Commit, Session
from tests.support.scripted import create_scripted_container, synthesize_speech

CHUNK_S, CHUNK_BYTES = 0.85, 850 * 32
SPAWN = multiprocessing.get_context("spawn")
LAYOUTS = {
    "memory": [ALL_SERVICES],
    "sqlite": [ALL_SERVICES],
    "nats": [ALL_SERVICES],
    "nats-processes": [[service] for service in (*WORKER_SERVICES, "gateway")],
}
# Synthesized on import, so that every process has the same scripted vocabulary.
SPEECH = synthesize_speech(SCRIPTED_TEXT)


def run_server_process(settings: dict[str, Any], services: Sequence[str], parent: Connection) -> None:
    gc.set_threshold(50_000)  # As the command line does.
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)

    async def run_server() -> None:
        async with Server(create_scripted_container(**settings), services) as server:
            parent.send(server.grpc_address)
            await asyncio.Event().wait()

    uvloop.run(run_server())


@contextlib.contextmanager
def run_service_processes(settings: dict[str, Any], groups: Sequence[Sequence[str]]) -> Iterator[str]:
    """Start a process per group of services. Yield the gRPC address of the last, which includes the gateway."""
    with contextlib.ExitStack() as cleanup:
        for services in groups:
            parent_end, child_end = SPAWN.Pipe()
            (
                process := SPAWN.Process(target=run_server_process, args=(settings, services, child_end), daemon=True)
            ).start()
            cleanup.callback(process.kill)
            address = parent_end.recv()
        yield address


async def run_live_session(channel: Any, subscriber_count: int, chunk_count: int, delay_s: float) -> list[float]:
    """Return the milliseconds from sending a chunk to each subscriber's receipt of each commit that it triggered."""
    sent_at: dict[int, float] = {}
    call = GatewayStub(channel).Translate()
    await call.write(TranslateRequest(session=Session(live=True)))
    request = SubscribeRequest(session_id=(await call.read()).session.id, lang="de")

    async def collect_latencies(commits: AsyncIterator[Any]) -> list[float]:
        return [
            (time.perf_counter() - sent_at[commit.audio_ms]) * 1000
            async for commit in commits
            if commit.audio_ms in sent_at and commit.text
        ]

    async def send_audio() -> list[float]:
        start = time.perf_counter() + delay_s
        for index in range(chunk_count):
            await asyncio.sleep(start + index * CHUNK_S - time.perf_counter())
            sent_at[(index + 1) * 850] = time.perf_counter()
            await call.write(TranslateRequest(pcm=SPEECH[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]))
        await asyncio.sleep(CHUNK_S)
        sent_at.clear()
        await call.done_writing()
        while await call.read() != grpc.aio.EOF:
            pass
        return []

    subscriptions = (collect_latencies(PublisherStub(channel).Subscribe(request)) for _ in range(subscriber_count))
    return list(itertools.chain(*await asyncio.gather(send_audio(), *subscriptions)))


async def measure_latency(address: str, session_count: int, subscriber_count: int, chunk_count: int) -> str:
    async with grpc.aio.insecure_channel(address) as channel:
        psutil.cpu_percent()
        setup_s = session_count / 40
        delays = [setup_s + CHUNK_S * index / session_count for index in range(session_count)]
        lags = await asyncio.gather(
            *(run_live_session(channel, subscriber_count // session_count, chunk_count, delay_s) for delay_s in delays)
        )
    return f"{format_percentiles(itertools.chain(*lags))}; the machine is {psutil.cpu_percent():.0f}% busy"


def measure_long_file(url: str, minutes: int) -> str:
    async def translate_file(path: str) -> list[Commit]:
        async with Livesub(create_scripted_container(nats=url)) as livesub:
            return [commit async for commit in livesub.translate(path) if commit.final]

    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        with wave.open(file.name, "wb") as writer:
            writer.setparams((1, 2, 16_000, 0, "NONE", ""))
            for _ in range(minutes):
                writer.writeframes(SPEECH)
        final_commits = uvloop.run(translate_file(file.name))
    first_ms, last_ms = (
        (end.wall_ms - start.wall_ms) / (end.audio_ms - start.audio_ms) * 850
        for start, end in [(final_commits[0], final_commits[11]), (final_commits[-12], final_commits[-1])]
    )
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{minutes} minutes: {final_commits[-1].wall_ms / 1000:.2f} s, {peak_mib:.0f} MiB; "
        f"{first_ms:.2f} ms a chunk in the first minute, {last_ms:.2f} ms in the last"
    )


def main() -> None:
    gc.set_threshold(50_000)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=40, help="per live session, up to 70")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--minutes", nargs="*", type=int, default=[6, 60], help="lengths of files to translate")
    arguments = parser.parse_args()
    with run_local_nats_server() as url:
        for minutes in arguments.minutes:
            with ProcessPoolExecutor(1, SPAWN) as executor:
                print(executor.submit(measure_long_file, url, minutes).result())
    for layout in arguments.layouts:
        with contextlib.ExitStack() as cleanup:
            settings = {
                "nats": cleanup.enter_context(run_local_nats_server()) if "nats" in layout else None,
                "store": "memory" if layout == "memory" else "disk",
                "state_dir": cleanup.enter_context(tempfile.TemporaryDirectory()),
            }
            address = cleanup.enter_context(run_service_processes(settings, LAYOUTS[layout]))
            for session_count, subscriber_count in [(1, 1), (100, 1000)]:
                lag = uvloop.run(measure_latency(address, session_count, subscriber_count, arguments.chunks))
                print(f"{layout}, {session_count} sessions, {subscriber_count} subscribers: {lag}")


if __name__ == "__main__":
    main()
