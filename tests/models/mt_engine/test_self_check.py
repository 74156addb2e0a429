import numpy as np
import pytest

from livesub.errors import LivesubError
from livesub.models.decoding import operations, packed_attention
from livesub.models.decoding.attention_replay import replay_attention
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.mt_engine.self_check import compute_reference_output, run_self_check
from livesub.runtime.thread_executor import ThreadExecutor
from tests.support import tiny_models

pytestmark = pytest.mark.slow


def encode_words(words):
    return [ord(char) % 90 for char in "".join(words)]


async def check_tiny_model():
    model = tiny_models.build_causal_model("gemma4", packed_attention.PACKED_ATTENTION)
    reference = compute_reference_output(model, encode_words, tiny_models.HEADS, "float32", 128)
    runner = CausalRunner(model, tiny_models.HEADS, 2, 128, ThreadExecutor("test"))
    return await run_self_check("tiny", reference, runner.run_decoding)


async def test_correct_engine_passes():
    assert await check_tiny_model() < 1e-4


@pytest.mark.parametrize(
    ("faulty_replay", "message"),
    [
        (lambda q, k, positions, scale, window: replay_attention(q, k, positions, scale, None), "differs"),
        (lambda q, k, positions, scale, window: replay_attention(q, k, positions, scale / 2, window), "differs"),
        (lambda *arguments: replay_attention(*arguments) * np.nan, "not finite"),
    ],
    ids=["no window", "wrong scale", "nan"],
)
async def test_faulty_attention_replay_is_rejected(monkeypatch, faulty_replay, message):
    monkeypatch.setattr(operations, "replay_attention", faulty_replay)
    with pytest.raises(LivesubError, match=message):
        await check_tiny_model()
