"""Lends idle cores to one operation at a time.

A fixed share per model wastes the cores of a model that is waiting. More threads than idle cores are much slower
than one thread, because an OpenMP team waits for its descheduled members.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController

LOAD_PATH = "/proc/loadavg"

_team = threading.local()  # `size`: the thread count of this thread's previous operation.


class ThreadLimits(NamedTuple):
    minimum: int = 1  # Used even if no core is idle.
    maximum: int = 1


def set_thread_count(count: int) -> None:
    """Set the number of threads for the calling thread's operations."""
    torch.get_num_threads()  # A thread's first call resets its count to the one that any thread set last.
    torch.set_num_threads(count)


@functools.cache
def _find_openmp_runtimes() -> list[Any]:
    """Unlike `torch.set_num_threads`, their setter affects the calling thread only and takes a microsecond."""
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)


@functools.cache
def _open_load_file() -> int | None:
    return os.open(LOAD_PATH, os.O_RDONLY) if os.access(LOAD_PATH, os.R_OK) else None


def count_runnable_threads() -> int | None:
    """Count the runnable threads of all processes, the caller included. Return None if the system does not tell."""
    descriptor = _open_load_file()
    return None if descriptor is None else int(os.pread(descriptor, 64, 0).split()[3].partition(b"/")[0])


def choose_thread_count(limits: ThreadLimits, runnable_count: int | None, team_size: int) -> int:
    """The previous team counts as runnable, since its members busy-wait for their next operation."""
    if runnable_count is None:
        return limits.minimum
    return max(limits.minimum, limits.maximum - max(0, runnable_count - team_size))


@contextlib.contextmanager
def use_idle_cores(limits: ThreadLimits) -> Iterator[None]:
    original_count = torch.get_num_threads()
    _team.size = choose_thread_count(limits, count_runnable_threads(), getattr(_team, "size", 1))
    for runtime in _find_openmp_runtimes():
        runtime.set_num_threads(_team.size)
    try:
        yield
    finally:
        for runtime in _find_openmp_runtimes():
            runtime.set_num_threads(original_count)
