"""Run programs in a thread, so that they can call a server on the test's event loop."""

import asyncio
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".mjs": "node"}


async def run_command(*command, expected_status=0, **options):
    """Return the command's stdout, or its stderr if `expected_status` is not 0."""
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == expected_status, result.stderr
    return result.stderr if expected_status else result.stdout


async def run_example(name, *arguments):
    """Run `examples/<name>` and return its stdout."""
    path = EXAMPLES / name
    return await run_command(INTERPRETERS[path.suffix], path, *arguments)
