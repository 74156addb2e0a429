"""Start-up and failure of the child process."""

import asyncio

import pytest

from livesub.errors import LivesubError, UnavailableError
from tests.support.decoding import run_to_completion
from tests.vllm.harness import create_state, start_engine


def test_start_failure_is_reported_in_one_line(gemma_directory, tmp_path):
    with pytest.raises(LivesubError, match=r"^vLLM cannot start: .*no_such_option.*$"):
        start_engine(tmp_path / "log", gemma_directory, [], no_such_option=1)


async def test_process_exit_fails_running_and_new_requests(gemma_directory, tmp_path):
    engine = start_engine(tmp_path / "log", gemma_directory, [])
    running = asyncio.create_task(run_to_completion(engine, create_state([5, 6], 120, heads=())))
    await asyncio.sleep(0)
    engine.process.kill()
    for request in (running, run_to_completion(engine, create_state([5, 6], heads=()))):
        with pytest.raises(UnavailableError, match="process has exited"):
            await request
    assert "process has exited" in engine.failure_reason
    await engine.close()
