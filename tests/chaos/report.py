"""Checks the sessions' text against the script, and prints the recovery times."""

import statistics
from signal import Signals

from livesub.client import Commit
from tests.chaos import script
from tests.chaos.workload import InvariantError

type Fault = tuple[str, Signals | str]


def print_recovery_times(heading: str, times_by_fault: dict[Fault, list[float]]) -> None:
    print(heading)
    for (target, kind), times in sorted(times_by_fault.items(), key=str):
        summary = f"median {statistics.median(times):4.1f}, worst {max(times):4.1f}"
        print(f"  {target:15}{getattr(kind, 'name', kind):8}{len(times):2} times, {summary}")


def check_logs(logs: dict[tuple[str, str], list[Commit]], end_ms: int, fault_count: int, subscriber_count: int) -> None:
    for (session_id, lang), commits in logs.items():
        if mismatch := script.find_mismatch(commits, end_ms, live=session_id == "live"):
            raise InvariantError(f"{session_id}/{lang} differs from the script: {mismatch}")
    all_commits = [commit for commits in logs.values() for commit in commits]
    print(
        f"{fault_count} faults: {subscriber_count} subscribers received their logs, which match the script"
        f" ({len(all_commits)} commits, {sum(commit.gap for commit in all_commits)} gaps)."
    )
