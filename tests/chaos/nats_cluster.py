"""A cluster of real NATS servers on loopback."""

import asyncio
import contextlib
import signal
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path

import httpx2

from tests.chaos.ports import find_stable_port


class NatsNode:
    def __init__(self, directory: Path, name: str) -> None:
        self.name, self.store_directory = name, directory / name
        self.port, self.route_port, self._monitor_port = find_stable_port(), find_stable_port(), find_stable_port()
        self.process: subprocess.Popen[bytes]

    def start_process(self, cluster: list[NatsNode]) -> None:
        command = f"nats-server -js -a 127.0.0.1 -p {self.port} -m {self._monitor_port} -n {self.name}"
        if len(cluster) > 1:
            routes = ",".join(f"nats://127.0.0.1:{node.route_port}" for node in cluster if node is not self)
            command += f" --cluster_name chaos --cluster nats://127.0.0.1:{self.route_port} --routes {routes}"
        self.process = subprocess.Popen(
            [*command.split(), "-sd", self.store_directory, "-l", f"{self.store_directory}.log"]
        )

    async def stop_process(self, signal_number: signal.Signals) -> None:
        self.process.send_signal(signal_number)
        await asyncio.to_thread(self.process.wait)

    async def wait_until_healthy(self) -> None:
        async with asyncio.timeout(120), httpx2.AsyncClient(trust_env=False) as http:
            while True:
                with contextlib.suppress(httpx2.HTTPError):
                    if (await http.get(f"http://127.0.0.1:{self._monitor_port}/healthz")).is_success:
                        return
                await asyncio.sleep(0.2)


class NatsCluster:
    def __init__(self, directory: Path, node_count: int) -> None:
        self.nodes = [NatsNode(directory, f"nats-{index}") for index in range(node_count)]
        self.urls = [f"nats://127.0.0.1:{node.port}" for node in self.nodes]
        self.settings = {"nats": ",".join(self.urls), "nats_replicas": node_count}

    def restart_stopped_nodes(self) -> None:
        for node in self.nodes:
            if node.process.poll() is not None:
                node.start_process(self.nodes)

    async def wait_until_healthy(self) -> None:
        for node in self.nodes:
            await node.wait_until_healthy()


@contextlib.asynccontextmanager
async def run_nats_cluster(directory: Path, node_count: int) -> AsyncIterator[NatsCluster]:
    cluster = NatsCluster(directory, node_count)
    async with contextlib.AsyncExitStack() as cleanup:
        for node in cluster.nodes:
            node.start_process(cluster.nodes)
            cleanup.push_async_callback(node.stop_process, signal.SIGKILL)
        await cluster.wait_until_healthy()
        yield cluster
