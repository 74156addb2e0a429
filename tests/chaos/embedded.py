"""Injects faults into one `livesub serve` that has no NATS and no standby."""

import asyncio
import itertools
import logging
import random
import resource
import signal
from collections import defaultdict
from pathlib import Path

from livesub.client import Client
from livesub.runtime.tasks import TaskSet
from tests.chaos import faults, faulty_models, script
from tests.chaos.outputs import OutputChecker
from tests.chaos.replicas import Replica
from tests.chaos.report import Fault, check_logs, print_recovery_times
from tests.chaos.subscribers import Subscriber
from tests.chaos.workload import InvariantError, Workload
from tests.support.audio_files import encode_wav
from tests.support.caption_server import run_caption_server

log = logging.getLogger(__name__)

MAX_RECOVERY_S = 2
KILL, STOP, FULL_DISK, EDIT = ("serve", signal.SIGKILL), ("serve", signal.SIGTERM), ("disk", "full"), ("TOML", "edited")
SHORT_SCHEDULE = [KILL, STOP, FULL_DISK, EDIT, *faulty_models.FAULTS]
FULL_SCHEDULE = [*SHORT_SCHEDULE * 15, *[KILL] * 30, *[FULL_DISK, EDIT, STOP] * 5]


def write_settings(path: Path, edit_count: int) -> Path:
    """Each edit changes the declared session's languages, latency and outputs."""
    path.write_text(f"""
        [[sessions]]
        id = "declared"
        feed = "talk.wav"
        realtime = true
        chunk_ms = 400
        to = ["de", "{("fr", "it", "es")[edit_count % 3]}"]
        latency = "{("low", "high")[edit_count % 2]}"
        outputs.record{edit_count} = {{ kind = "file", lang = "de", path = "declared{edit_count}.srt" }}
    """)
    return path


async def run_faults(directory: Path, seed: int, schedule: list[Fault], check_latency: bool) -> None:
    rng, recovery_times_s, edit_count = random.Random(seed), defaultdict[Fault, list[float]](list), 0
    (directory / "talk.wav").write_bytes(encode_wav(script.PCM * (1 + len(schedule) // 20)).read())
    settings = {"config": write_settings(directory / "livesub.toml", 0), "state_dir": directory / "state"}
    settings |= OutputChecker.build_settings(directory)
    (server := Replica("serve", directory / "serve.log", faulty_models.create_container, **settings)).start_process()
    try:
        await server.wait_until_ready()
        async with run_caption_server() as caption_server, TaskSet() as tasks:
            workload, outputs = Workload(None, tasks), OutputChecker(directory, caption_server)
            plans = [plan for plan in faults.build_plans(outputs) if not plan.timed_words]
            await workload.start_sessions(plans, {"gateway": [server], "publisher": [server]}, script.PCM)
            declared = Subscriber("declared", "de", "SSE", [server])
            declared_task = tasks.start_task(declared.collect_commits())
            await workload.wait_for_new_text()
            for fault in rng.sample(schedule, len(schedule)):
                await asyncio.sleep(rng.uniform(0, 0.4))
                log.info("%r at %d ms", fault, workload.sender.now_ms)
                if fault == EDIT:
                    write_settings(settings["config"], edit_count := edit_count + 1)
                await _inject_fault(fault, server, directory, rng)
                recovery_times_s[fault].append(await workload.wait_for_new_text())
            logs = await workload.finish_sessions(end_ms := script.find_sentence_end(workload.sender.now_ms + 1000))
            lost_count = await outputs.count_lost_captions(logs["lossless", "de"])
            async with Client(server.grpc) as client:
                status = await client.end("declared")
            await declared_task
    finally:
        server.send_signal(signal.SIGKILL)
    print_recovery_times("Seconds from the end of a fault until every subscriber has new text:", recovery_times_s)
    check_logs(logs, end_ms, len(schedule), len(workload.subscribers))
    words = "".join(commit.text for commit in declared.commits).split()[:-1]  # Its end cuts a sentence.
    if words != [word.text.upper() for word in itertools.islice(script.generate_words(), len(words))]:
        raise InvariantError("the declared session differs from the script")
    if list(status.outputs) != [f"record{edit_count}"] or status.audio_ms < end_ms:
        raise InvariantError("the declared session lacks its last edit, or is behind")
    print(f"The declared session matches too. No caption was posted twice, and {lost_count} were not posted.")
    restart_times_s = [seconds for fault in (KILL, STOP, EDIT) for seconds in recovery_times_s[fault]]
    if lost_count > len(restart_times_s):
        raise InvariantError("a restart lost more than the one caption in flight")
    if check_latency and max(restart_times_s) > MAX_RECOVERY_S:
        raise InvariantError(f"after a restart, text took over {MAX_RECOVERY_S} s")


async def _inject_fault(fault: Fault, server: Replica, directory: Path, rng: random.Random) -> None:
    if fault in faulty_models.FAULTS:
        await faulty_models.trigger_fault(directory, *fault)
    elif fault == FULL_DISK:  # With this limit, every write to a file fails.
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        await asyncio.sleep(rng.uniform(0.5, 3))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    else:
        server.send_signal(signal.SIGTERM if fault == STOP else signal.SIGKILL)
        await server.wait_until_exited()
        server.start_process()
        await server.wait_until_ready()
