"""Injects faults in a seeded order while sessions run on scripted models."""

import asyncio
import logging
import random
import shutil
from collections import defaultdict
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals

from livesub.app.server import ALL_SERVICES
from livesub.client import Plan
from tests.chaos import faulty_models, script
from tests.chaos.nats_cluster import NatsCluster, run_nats_cluster
from tests.chaos.outputs import OutputChecker
from tests.chaos.replicas import Replica, run_replicas
from tests.chaos.report import Fault, check_logs, print_recovery_times
from tests.chaos.workload import InvariantError, Workload, open_workload
from tests.support.caption_server import run_caption_server

log = logging.getLogger(__name__)

MAX_RECOVERY_S = 5
NODE, CLUSTER = "one NATS node", "all NATS nodes"
EMPTIED = "emptied"

SERVICE_FAULTS = [(service, signal_number) for service in ALL_SERVICES for signal_number in (SIGKILL, SIGSTOP, SIGTERM)]
FULL_SCHEDULE = [*SERVICE_FAULTS * 5, *[(service, SIGKILL) for service in ALL_SERVICES], *[(NODE, SIGKILL)] * 3]
FULL_SCHEDULE += [(CLUSTER, SIGTERM)] * 2 + faulty_models.FAULTS * 5
EMPTIED_SCHEDULE = [(CLUSTER, EMPTIED)] * 14
SHORT_SCHEDULE = [(service, SIGKILL) for service in ALL_SERVICES]
SHORT_SCHEDULE += [("gateway", SIGSTOP), ("policy", SIGSTOP), ("asr", SIGTERM), (CLUSTER, SIGTERM)]


def build_plans(outputs: OutputChecker) -> list[Plan]:
    return [
        Plan(id="live", to=["en", "de"], live=True, chunk_ms=400),
        Plan(id="lossless", to=["en", "de"], chunk_ms=400, outputs=outputs.build_specs("de")),
        Plan(id="words", to=["de"], timed_words=True, chunk_ms=400),
    ]


def find_active_replica(replicas: list[Replica]) -> Replica:
    return max(replicas, key=lambda replica: replica.last_active_at.value)


async def run_faults(directory: Path, seed: int, faults: list[Fault], node_count: int, check_latency: bool) -> None:
    rng, recovery_times_s = random.Random(seed), defaultdict[Fault, list[float]](list)
    async with (
        run_nats_cluster(directory, node_count) as cluster,
        run_caption_server() as caption_server,
        run_replicas(
            directory, 2, faulty_models.create_container, **cluster.settings, **OutputChecker.build_settings(directory)
        ) as replicas,
        open_workload(cluster) as workload,
    ):
        outputs = OutputChecker(directory, caption_server)
        await workload.start_sessions(build_plans(outputs), replicas, script.PCM)
        await workload.wait_for_new_text()
        baseline_s = await workload.wait_for_new_text()
        for target, signal_number in rng.sample(faults, len(faults)):
            await asyncio.sleep(rng.uniform(0, 0.4))
            log.info("%r of %s at %d ms", signal_number, target, workload.sender.now_ms)
            if target in replicas:
                seconds = await _inject_service_fault(find_active_replica(replicas[target]), signal_number, workload)
            elif target in faulty_models.ROLES:
                await faulty_models.trigger_fault(directory, target, signal_number)
                seconds = await workload.wait_for_new_text()
            else:
                seconds = await _inject_nats_fault(cluster, target, signal_number, workload)
            log.info("resumed in %.1f s", seconds)
            recovery_times_s[target, signal_number].append(seconds)
        end_ms = script.find_sentence_end(workload.sender.now_ms + 1000)
        logs = await workload.finish_sessions(end_ms, is_store_whole=faults != EMPTIED_SCHEDULE)
        lost_count = await outputs.count_lost_captions(logs["lossless", "de"])
    print_recovery_times(
        f"Seconds until every subscriber has new text ({baseline_s:.1f} with no fault):", recovery_times_s
    )
    check_logs(logs, end_ms, len(faults), len(workload.subscribers))
    print(f"The subtitle file matches its log. No caption was posted twice, and {lost_count} were not posted.")
    if lost_count > sum(target in ("gateway", NODE, CLUSTER) for target, _ in faults):
        raise InvariantError("a failover lost more than the one caption in flight")
    late_count = sum(
        seconds > MAX_RECOVERY_S
        for (target, _), times in recovery_times_s.items()
        if target in replicas
        for seconds in times
    )
    if check_latency and late_count:
        raise InvariantError(f"after {late_count} faults of a service, text took over {MAX_RECOVERY_S} s")


async def _inject_service_fault(replica: Replica, signal_number: Signals, workload: Workload) -> float:
    replica.send_signal(signal_number)
    seconds = await workload.wait_for_new_text()
    if signal_number == SIGSTOP:
        replica.send_signal(SIGCONT)
        await workload.wait_for_new_text()  # Give the previous owner time to attempt a stale write.
    else:
        await replica.wait_until_exited()
        replica.start_process()
        await replica.wait_until_ready()
    return seconds


async def _inject_nats_fault(
    cluster: NatsCluster, target: str, signal_number: Signals | str, workload: Workload
) -> float:
    nodes = cluster.nodes
    if target == NODE:
        stream_cluster = (await workload.jetstream.stream_info("LIVESUB_COMMIT")).cluster
        nodes = [node for node in nodes if stream_cluster and node.name == stream_cluster.leader]
    await asyncio.gather(*(node.stop_process(SIGTERM if signal_number == EMPTIED else signal_number) for node in nodes))
    for node in nodes if signal_number == EMPTIED else ():
        shutil.rmtree(node.store_directory)
    if target == CLUSTER:
        cluster.restart_stopped_nodes()
    seconds = await workload.wait_for_new_text()
    cluster.restart_stopped_nodes()
    await cluster.wait_until_healthy()
    await workload.wait_for_new_text()
    return seconds
