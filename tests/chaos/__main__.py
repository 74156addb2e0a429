"""Inject faults into a running livesub, and check that no text is lost, repeated or late. See docs/reliability.md."""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from livesub.errors import LivesubError
from tests.chaos import embedded, faults, real_models, soak
from tests.chaos.workload import InvariantError

PARTS = {
    "faults": lambda directory, seed: faults.run_faults(
        directory, seed, faults.FULL_SCHEDULE, node_count=3, check_latency=True
    ),
    "emptied": lambda directory, seed: faults.run_faults(
        directory, seed, faults.EMPTIED_SCHEDULE, node_count=1, check_latency=False
    ),
    "embedded": lambda directory, seed: embedded.run_faults(
        directory, seed, embedded.FULL_SCHEDULE, check_latency=True
    ),
    "short-embedded": lambda directory, seed: embedded.run_faults(
        directory, seed, embedded.SHORT_SCHEDULE, check_latency=False
    ),
    "real-models": lambda directory, _: real_models.run_with_real_models(directory),
    "soak": lambda directory, _: soak.run_soak(directory, hours=8),
    "short": lambda directory, seed: faults.run_faults(
        directory, seed, faults.SHORT_SCHEDULE, node_count=1, check_latency=False
    ),
}


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    arguments, failed, started_at = parser.parse_args(), False, time.monotonic()
    for part in [arguments.only] if arguments.only else ["faults", "emptied", "embedded", "real-models", "soak"]:
        directory = Path(tempfile.mkdtemp(prefix=f"livesub-chaos-{part}-"))
        logging.basicConfig(filename=directory / "chaos.log", format="%(asctime)s %(message)s", force=True)
        logging.getLogger(__package__).setLevel(logging.INFO)
        try:
            uvloop.run(PARTS[part](directory, arguments.seed))
        except (InvariantError, LivesubError, TimeoutError) as error:
            print(f"FAILED: {str(error) or 'timeout'}. The logs are in {directory}")
            failed = True
        else:
            shutil.rmtree(directory)
    print(f"{'Failed' if failed else 'Passed'} in {time.monotonic() - started_at:.0f} s.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
