import asyncio

import pytest

from livesub.runtime.thread_executor import Batcher, ThreadExecutor


async def test_concurrent_items_are_batched_up_to_maximum_size():
    batches = []

    def double_items(items):
        batches.append(items)
        return [2 * item for item in items]

    batcher = Batcher(double_items, ThreadExecutor("test"), max_batch_size=3)
    assert await asyncio.gather(*map(batcher.submit_item, range(5))) == [0, 2, 4, 6, 8]
    assert batches == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("process_batch", "expected_type"),
    [(lambda items: [1 // item for item in items], ZeroDivisionError), (lambda items: items[:1], ValueError)],
    ids=["exception", "missing result"],
)
async def test_batch_failure_reaches_every_caller_and_next_batch_runs(process_batch, expected_type):
    batcher = Batcher(process_batch, ThreadExecutor("test"), max_batch_size=2)
    first, second, third = await asyncio.gather(*map(batcher.submit_item, [1, 0, 1]), return_exceptions=True)
    assert (type(first), type(second), third) == (expected_type, expected_type, 1)
