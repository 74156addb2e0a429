"""Translate the demo clip into German and Chinese at once, over a real nats-server."""

import subprocess
import sys
from pathlib import Path

from livesub.bus.nats.local_server import run_local_nats_server


def main() -> int:
    directory = Path(__file__).parent
    print((directory / "script.txt").read_text("utf-8"))
    with run_local_nats_server() as url:
        command = ["livesub", "translate", str(directory / "clip.opus"), "--to", "de,zh", "--nats", url]
        print("$", *command, flush=True)
        return subprocess.call([sys.executable, "-m", *command])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
