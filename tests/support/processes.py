"""livesub as a subprocess on loopback."""

import socket
import subprocess
import sys
import time

LIVESUB = [sys.executable, "-m", "livesub"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_blocking(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timeout: the condition is still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def run_livesub(*arguments, **options):
    return subprocess.run([*LIVESUB, *map(str, arguments)], capture_output=True, text=True, **options)


class ServiceProcess:
    """A livesub process that is terminated when the `with` block ends. Its standard error goes to `log`."""

    def __init__(self, log, arguments, env=None):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen([*LIVESUB, *map(str, arguments)], stderr=file, env=env)

    def wait_until_ready(self):
        wait_until_blocking(lambda: "ready:" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(20)
