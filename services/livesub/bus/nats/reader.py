"""An ordered reader of one subject that survives NATS restarts and the loss of a cluster node.

nats-py's ordered consumer (2.17) is not used because it requests a new consumer at each missed heartbeat even while
disconnected. After a 20 s outage, its 200 readers created 2,551 consumers and resumed in 3.8 s; these created 200 and
resumed in 0.7 s. It also hides heartbeats, which `outage_timeout_s` needs.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, Header

from livesub.bus.base import Entry
from livesub.bus.nats.errors import translate_nats_errors
from livesub.bus.nats.streams import StreamTable, get_stream_name
from livesub.bus.subjects import get_log_kind
from livesub.errors import UnavailableError

HEARTBEAT_INTERVAL_S = 0.9  # A log that gets every 850 ms chunk needs no heartbeat.
IDLE_TIMEOUT_S, RETRY_INTERVAL_S = 2.0, 0.1
HEARTBEAT_FACTORS = {"plan": 4, "owner": 4}  # These seldom change, and no text depends on reading them promptly.
MAX_BATCH_SIZE = 1000


async def read_subject(
    client: Client, streams: StreamTable, subject: str, after: int, outage_timeout_s: float
) -> AsyncGenerator[list[Entry[bytes]]]:
    """Yield batches from position `after`. Recreate the consumer if it misses its heartbeats or skips a message."""
    received_at = time.monotonic()
    timeout_s = outage_timeout_s + IDLE_TIMEOUT_S * HEARTBEAT_FACTORS.get(get_log_kind(subject), 1)
    while time.monotonic() - received_at <= timeout_s:
        with contextlib.suppress(nats.errors.Error, UnavailableError, TimeoutError):
            async with contextlib.aclosing(_run_consumer(client, streams, subject, after)) as batches:
                async for batch in batches:
                    if batch:
                        yield batch
                        after = batch[-1].position
                    received_at = time.monotonic()
        await asyncio.sleep(RETRY_INTERVAL_S)
    raise UnavailableError("the connection to NATS is lost")


async def _run_consumer(
    client: Client, streams: StreamTable, subject: str, after: int
) -> AsyncGenerator[list[Entry[bytes]]]:
    """A heartbeat yields an empty batch. Flow control is acknowledged only as the caller consumes batches."""
    if not streams.is_verified:
        return
    offset = streams.offsets[kind := get_log_kind(subject)]
    factor = HEARTBEAT_FACTORS.get(kind, 1)
    pending, delivered_count = asyncio.Queue[Msg](), 0
    subscription = await client.subscribe(inbox := client.new_inbox(), cb=pending.put)
    try:
        config = ConsumerConfig(
            deliver_subject=inbox,
            filter_subject=subject,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=max(0, after - offset) + 1,
            ack_policy=AckPolicy.NONE,
            flow_control=True,
            idle_heartbeat=HEARTBEAT_INTERVAL_S * factor,
            inactive_threshold=5,
            num_replicas=1,
            mem_storage=True,
        )
        with translate_nats_errors():
            await client.jetstream(timeout=1).add_consumer(get_stream_name(kind), config)
        is_in_sequence = True
        while is_in_sequence and offset == streams.offsets[kind]:
            async with asyncio.timeout(IDLE_TIMEOUT_S * factor):
                messages = [await pending.get()]
            messages += [pending.get_nowait() for _ in range(min(pending.qsize(), MAX_BATCH_SIZE))]
            batch = []
            for message in messages:
                headers = message.headers or {}
                if message.reply.startswith("$JS.ACK"):
                    sequence, delivered_count = message.metadata.sequence, delivered_count + 1
                    if not (is_in_sequence := sequence.consumer == delivered_count):
                        break
                    if (entry := streams.build_entry(kind, message.data, sequence.stream, headers)).position > after:
                        batch.append(entry)
                elif flow_control_subject := message.reply or headers.get(Header.CONSUMER_STALLED):
                    await client.publish(flow_control_subject)
                elif not (is_in_sequence := headers.get(Header.LAST_CONSUMER) == str(delivered_count)):
                    break
            yield batch
    finally:
        with contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()
