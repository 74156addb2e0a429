"""`livesub serve` with SQLite and scripted models: a restart with many long sessions, and API calls at their limits."""

import argparse
import asyncio
import base64
import contextlib
import gc
import random
import sqlite3
import string
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx2
import uvloop

from benchmarks.service_overhead import SPEECH, run_service_processes
from livesub.app.server import ALL_SERVICES
from livesub.client import Client, Plan
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Commit
from tests.support.audio_files import encode_wav
from tests.support.processes import find_free_port

COMMITS_PER_HOUR = 3600 * 1000 // 850  # One at every chunk.
LANGS = "de,fr,it,es,pt,nl,sv,da,fi,pl,cs,sk,hu,ro,bg,el,tr,ru,uk,he,ar,hi,id,ms,vi,th,ko,ja,zh,ca,hr,sl"
PROBE_INTERVAL_S = 0.02


async def create_sessions(address: str, session_count: int) -> None:
    async with Client(address) as client:
        for index in range(session_count):
            await client.create(Plan(id=f"long{index}"))


def append_commits(directory: Path, hours: float) -> None:
    """Writing them through the services would take as long as the sessions."""
    commit = Commit(lang="de", text=" zwei Wörter", checkpoint={"accepted": "x" * 60, "looked_at": range(9)})
    commit.checkpoint.transcript_seq, rows = 1, []
    for seq in range(1, round(hours * COMMITS_PER_HOUR) + 1):
        commit.seq, commit.final, commit.start_ms, commit.end_ms = seq, seq % 8 == 0, 850 * (seq - 1), 850 * seq
        rows.append((seq, commit.SerializeToString()))
    for path in directory.glob("sessions/*.sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            for subject in (f"livesub.{path.stem}.commit.de", f"livesub.{path.stem}.verbatim"):
                connection.executemany(f"INSERT OR REPLACE INTO entry VALUES ('{subject}', ?, 0, '{{}}', ?)", rows)


async def wait_until_resumed(address: str, session_count: int, last_seq: int) -> None:
    """Each session's new worker has appended a commit, and a subscriber has resumed to read it."""
    async with Client(address) as client:

        async def read_commit(index: int) -> None:
            async with contextlib.aclosing(client.subscribe(f"long{index}", "de", last_seq + 1)) as commits:
                await anext(commits)

        await asyncio.gather(*map(read_commit, range(session_count)))


def build_requests() -> dict[str, tuple[str, str, dict[str, Any]]]:
    rng = random.Random(0)

    def generate_phrase(word_count: int) -> str:
        return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))

    glossary = "en,de\n" + "".join(f"{generate_phrase(4)},{generate_phrase(3)}\n" for _ in range(10_000))
    blocklist = "".join(f"{generate_phrase(3)}\n" for _ in range(10_000))
    transcript = "/v1/sessions/long0/languages/de/transcript"
    return {
        "nothing": ("GET", "/healthz", {}),
        "create, 32 languages": ("POST", "/v1/sessions", {"json": {"id": "large", "to": LANGS}}),
        "glossary": ("PUT", "/v1/sessions/large/glossary", {"content": glossary}),
        "blocklist": ("PUT", "/v1/sessions/large/blocklist", {"content": blocklist}),
        "clear": ("POST", "/v1/sessions/large/languages/de/clear", {}),
        "create with both lists": (
            "POST",
            "/v1/sessions",
            {"json": {"to": LANGS, "glossary": glossary, "blocklist": blocklist}},
        ),
        "list": ("GET", "/v1/sessions", {}),
        "transcript as srt": ("GET", f"{transcript}?format=srt", {}),
        "transcript as jsonl": ("GET", f"{transcript}?format=jsonl", {}),
        "delete": ("DELETE", "/v1/sessions/long0", {}),
        "upload of 30 minutes": ("PUT", "/v1/sessions/long1/media", {"content": encode_wav(SPEECH * 30).read()}),
    }


async def measure_stalls(http_address: str) -> None:
    """Meanwhile, another session sends a chunk every 20 ms and waits until every service has processed it."""

    async def send_chunks() -> None:
        chunk = base64.b64encode(bytes(4 * 1600)).decode()
        while True:
            started_at = time.perf_counter()
            body = {"session_id": "probe", "waveform": chunk}
            (await http.post("/simulstream/process_chunk", json=body)).raise_for_status()
            durations_s.append(time.perf_counter() - started_at)
            await asyncio.sleep(PROBE_INTERVAL_S)

    requests, durations_s = build_requests(), list[float]()
    async with httpx2.AsyncClient(base_url=f"http://{http_address}", timeout=60) as http, TaskSet() as tasks:
        tasks.start_task(send_chunks())
        await asyncio.sleep(1)
        for name, (method, path, options) in requests.items():
            durations_s.clear()
            started_at = time.perf_counter()
            (await http.request(method, path, **options)).raise_for_status()
            call_s = time.perf_counter() - started_at
            await asyncio.sleep(1.5)  # The workers apply a change after the reply.
            print(f"{name}: {call_s:.2f} s; the other session's slowest chunk took {max(durations_s) * 1000:.0f} ms")


def main() -> None:
    gc.set_threshold(50_000)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=100)
    parser.add_argument("--hours", type=float, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        settings = {"state_dir": directory, "port": find_free_port(), "chunk_ms": 100}
        with run_service_processes(settings, [ALL_SERVICES]) as address:
            uvloop.run(create_sessions(address, arguments.sessions))
        append_commits(Path(directory), arguments.hours)
        size_mb = sum(path.stat().st_size for path in Path(directory).glob("sessions/*")) / 1e6
        started_at = time.monotonic()
        with run_service_processes(settings, [ALL_SERVICES]) as address:
            ready_s = time.monotonic() - started_at
            uvloop.run(wait_until_resumed(address, arguments.sessions, round(arguments.hours * COMMITS_PER_HOUR)))
            print(f"{size_mb:.0f} MB: ready in {ready_s:.1f} s, all resumed in {time.monotonic() - started_at:.1f} s")
            uvloop.run(measure_stalls(f"127.0.0.1:{settings['port']}"))


if __name__ == "__main__":
    main()
