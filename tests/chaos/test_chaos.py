"""The short form of `make chaos`. It checks the text, but not the recovery time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("part", "summary"), [("short", "10 faults: 15"), ("short-embedded", "8 faults: 12")])
def test_no_text_is_lost_or_repeated_under_faults(tmp_path, part, summary):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    result = subprocess.run(
        [sys.executable, "-m", "tests.chaos", "--only", part],
        cwd=Path(__file__).resolve().parents[2],
        env={**os.environ, "PATH": path, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{summary} subscribers received their logs" in result.stdout
