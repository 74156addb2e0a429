"""The speed of one CPU core. It is measured once and stored, so that every run selects the same models."""

import contextlib
import math
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, PositiveFloat

from livesub.models.hardware_config import HardwareConfig
from livesub.runtime.atomic_file import write_atomically

# The reference core of `CatalogueEntry.cpu_cost`, an AMD Zen 3: multiplications in int8, and bytes read, per second.
REFERENCE_PRODUCT_RATE, REFERENCE_READ_RATE = 55e9, 19e9
ROW_COUNT, INPUT_WIDTH, OUTPUT_WIDTH, READ_BYTES = 256, 768, 3072, 2**28


class StoredSpeed(BaseModel):
    format: Literal[1]
    speed: PositiveFloat


def get_core_speed(hardware: HardwareConfig) -> float:
    """Return the speed as a multiple of the reference core's."""
    if not hardware.cache_directory:
        return measure_core_speed(hardware)
    path = _get_path(hardware.cache_directory, hardware.precision)
    with contextlib.suppress(OSError, ValueError):
        return StoredSpeed.model_validate_json(path.read_bytes()).speed
    speed = measure_core_speed(hardware)
    with contextlib.suppress(OSError):
        write_atomically(path, StoredSpeed(format=1, speed=speed).model_dump_json().encode())
    return speed


def _get_path(cache_directory: Path, precision: str) -> Path:
    """Machines with different processors may share a home directory."""
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return cache_directory / "speed" / f"{'-'.join(filter(str.isalnum, processor.split()))}-{precision}.json"


def measure_core_speed(hardware: HardwareConfig) -> float:
    """An encoder is bound by arithmetic and a decoder by memory, so take the geometric mean of both rates."""
    dtype = torch.float32 if hardware.precision == "int8" else getattr(torch, hardware.precision)

    def measure_rates() -> float:
        layer = torch.nn.Sequential(torch.nn.Linear(INPUT_WIDTH, OUTPUT_WIDTH, device="meta", dtype=dtype))
        torch.nn.init.ones_(layer.to_empty(device="cpu")[0].weight)  # type: ignore[arg-type]
        layer = HardwareConfig(precision=hardware.precision).prepare_model(layer)
        rows, memory = torch.ones(ROW_COUNT, INPUT_WIDTH, dtype=dtype), torch.ones(READ_BYTES // 4, dtype=torch.float32)
        product_rate = ROW_COUNT * INPUT_WIDTH * OUTPUT_WIDTH / _measure_seconds(lambda: layer(rows))
        read_rate = READ_BYTES / _measure_seconds(memory.sum)
        return math.sqrt(product_rate / REFERENCE_PRODUCT_RATE * read_rate / REFERENCE_READ_RATE)

    return round(hardware.create_executor("speed", threads=1).submit_job(measure_rates).result(), 2)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the least CPU time of several calls, which other processes affect little."""
    durations = []
    for _ in range(12):
        start = time.thread_time()
        function()
        durations.append(time.thread_time() - start)
    return min(durations)
