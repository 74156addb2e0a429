import asyncio
from contextlib import aclosing

import pytest

from livesub.errors import UnavailableError
from livesub.runtime.tasks import TaskSet


async def raise_error(error):
    raise error


async def block_forever():
    await asyncio.Event().wait()


async def test_failure_interrupts_block_and_cancels_other_tasks():
    with pytest.raises(KeyError):
        async with TaskSet() as tasks:
            sibling = tasks.start_task(block_forever())
            tasks.start_task(raise_error(KeyError()))
            await block_forever()
    assert sibling.cancelled()
    assert not asyncio.current_task().cancelling()


async def test_leaving_block_cancels_tasks_without_logging(caplog):
    async with TaskSet() as tasks:
        task = tasks.start_task(block_forever())
        await asyncio.sleep(0)
    assert task.cancelled()
    assert not caplog.records


async def test_owner_receives_first_failure_and_all_failures_are_logged(caplog):
    tasks, secret = TaskSet(), "confidential speech"
    tasks.start_task(raise_error(UnavailableError("NATS stopped answering")))
    tasks.start_task(raise_error(KeyError(secret)))
    with pytest.raises(UnavailableError):
        await tasks.wait_for_failure()
    first, second = caplog.messages
    assert first == "background task raise_error failed: NATS stopped answering"
    assert second.startswith("background task raise_error failed with KeyError\n") and "in raise_error" in second
    assert secret not in caplog.text


async def test_isolated_failure_is_logged_and_reaches_only_its_awaiter(caplog):
    async with TaskSet() as tasks:
        with pytest.raises(KeyError):
            await tasks.start_task(raise_error(KeyError()), isolated=True)
        await asyncio.sleep(0)
    assert tasks.failure is None
    assert "failed with KeyError" in caplog.text


async def test_external_cancellation_takes_precedence_over_failure():
    async def cancel_owner_and_fail():
        asyncio.get_running_loop().call_soon(owner.cancel)
        raise KeyError

    async def run_block():
        async with TaskSet() as tasks:
            tasks.start_task(cancel_owner_and_fail())
            await block_forever()

    owner = asyncio.create_task(run_block())
    await asyncio.wait([owner])
    assert owner.cancelled()


async def test_failure_reaches_consumer_of_suspended_generator():
    async def generate_items():
        async with TaskSet() as tasks:
            tasks.start_task(raise_error(KeyError()))
            yield

    with pytest.raises(KeyError):
        async with aclosing(generate_items()) as items:
            async for _ in items:
                await block_forever()
    assert not asyncio.current_task().cancelling()
