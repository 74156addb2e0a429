"""A temporary nats-server on loopback, for the demo, the benchmarks and the tests."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from livesub.errors import LivesubError


@contextlib.contextmanager
def run_local_nats_server(jetstream: bool = True, config: str = "") -> Iterator[str]:
    """Start a server and yield its URL. Leaving the block kills it and deletes its data."""
    executable = shutil.which("nats-server") or shutil.which("nats-server", path=Path(sys.executable).parent)
    if not executable:
        raise LivesubError("nats-server is not on PATH: `make demo` fetches one")
    with tempfile.TemporaryDirectory(prefix="livesub-nats-") as directory:
        (config_file := Path(directory) / "server.conf").write_text(f"{config}\nserver_name: local")
        options = ["--config", str(config_file), "--addr", "127.0.0.1", "--port", "-1", "--ports_file_dir", directory]
        storage = ["--jetstream", "--store_dir", directory] if jetstream else []
        with subprocess.Popen([executable, *options, *storage], stderr=subprocess.DEVNULL) as server:
            try:
                ports_file = Path(directory) / f"nats-server_{server.pid}.ports"
                while not (ports_file.exists() and ports_file.stat().st_size):
                    if server.poll() is not None:
                        raise LivesubError(f"nats-server exited with status {server.returncode}")
                    time.sleep(0.01)
                yield json.loads(ports_file.read_bytes())["nats"][0]
            finally:
                server.kill()
