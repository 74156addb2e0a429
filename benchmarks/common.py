"""Paths, arguments and statistics that the benchmarks share."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
CLIP = ROOT / "demo" / "clip.opus"
# One minute of scripted speech, in sentences of 17 words.
SCRIPTED_TEXT = " ".join(f"Word{index}" + "." * (index % 17 == 16) for index in range(187))


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="a data set in the IWSLT long-form layout")
    return parser


def list_recordings(data_directory: Path) -> list[Path]:
    if not (recordings := sorted((data_directory / "audio").glob("*"))):
        raise SystemExit(f"no recordings in {data_directory / 'audio'}: check --data")
    return recordings


def format_percentiles(values_ms: Iterable[float]) -> str:
    median, p95 = np.percentile(list(values_ms), [50, 95])
    return f"median {median:.1f} ms, 95th percentile {p95:.1f} ms"
