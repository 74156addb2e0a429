import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.gateway.feeds.pcm import PcmChunk
from livesub.gateway.feeds.timestamp_synchronizer import TimestampSynchronizer
from livesub.messages.audio import BYTES_PER_MS
from livesub.messages.pts import PTS_PERIOD_S


@settings(max_examples=25)
@given(
    start_s=st.sampled_from([-4.0, 0.0, PTS_PERIOD_S - 10, 2 * PTS_PERIOD_S - 10]),
    drift=st.floats(-0.002, 0.002),
    jumps=st.dictionaries(st.integers(1, 2999), st.floats(0, 100) | st.floats(-5000, -0.3), max_size=5),
)
def test_anchors_map_every_chunk_to_its_timestamp(start_s, drift, jumps):
    synchronizer, pcm = TimestampSynchronizer(live=True), b"\1" * 20 * BYTES_PER_MS
    timestamp_s, sent_s, offsets_s = start_s, 0.0, []
    for index in range(3000):
        timestamp_s += 0.02 * (1 + drift) + jumps.get(index, 0)
        wrapped_s = timestamp_s if timestamp_s < PTS_PERIOD_S else timestamp_s % PTS_PERIOD_S
        *inserted, last = synchronizer.align_chunk(PcmChunk(pcm, wrapped_s))
        for item in inserted:
            if isinstance(item, int):
                offsets_s.append(item / 90_000 - sent_s)
            else:
                sent_s += PcmChunk(item).duration_s
        assert last == pcm
        # A small backward jump is tolerated for MAX_OVERLAP_DURATION_S before it creates an anchor.
        if not any(index - 30 < jump_index <= index for jump_index in jumps):
            assert abs((offsets_s[-1] + sent_s - timestamp_s + 1) % PTS_PERIOD_S - 1) < 0.04
        sent_s += 0.02
    assert len(offsets_s) <= 5 + len(jumps)


def test_jitter_creates_no_anchors():
    synchronizer, rng = TimestampSynchronizer(live=True), np.random.default_rng(0)
    chunks = (PcmChunk(bytes(20 * BYTES_PER_MS), index * 0.02 + rng.uniform(-0.04, 0.04)) for index in range(5000))
    items = [item for chunk in chunks for item in synchronizer.align_chunk(chunk)]
    assert sum(isinstance(item, int) for item in items) == 1
    assert sum(map(len, items[1:])) / BYTES_PER_MS == pytest.approx(100_000, abs=100)
