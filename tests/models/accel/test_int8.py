import asyncio
import os

import pytest
import torch
import transformers

from livesub.models.accel import idle_cores, int8
from livesub.models.accel.idle_cores import ThreadLimits
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.hardware_config import HardwareConfig
from tests.support import tiny_models
from tests.support.decoding import create_state, generate_prompt, record_batches, run_to_completion

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not int8.is_supported(), reason="8-bit kernels need an x86 CPU")]


def build_model():
    """Below a width of 128, a one-row rotation uses another BLAS kernel, which rounds differently."""
    return tiny_models.build_causal_model("smollm3", "eager", hidden_size=128, intermediate_size=128).bfloat16()


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """A tiny bfloat16 checkpoint that is treated as a large one."""
    monkeypatch.setattr(int8, "LARGE_PARAMETER_COUNT", 0)
    build_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def conversions(monkeypatch):
    calls, quantize_weights = [], int8.quantize_weights
    monkeypatch.setattr(int8, "quantize_weights", lambda weights: calls.append(1) or quantize_weights(weights))
    return calls


def load_model(checkpoint, attention="eager"):
    hardware = HardwareConfig(precision="int8", max_threads=2, cache_directory=checkpoint.parent / "cache")
    return hardware.load_model(transformers.AutoModelForCausalLM, checkpoint, attn_implementation=attention)


def compute_logits(checkpoint):
    return load_model(checkpoint)(torch.tensor([generate_prompt(9)])).logits


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("create_kernel", [int8.create_fbgemm_kernel, int8.create_onednn_kernel])
@torch.no_grad()
def test_result_is_close_despite_outliers_and_independent_of_other_rows(create_kernel):
    torch.manual_seed(0)
    linears, rows = [torch.nn.Linear(512, 256), torch.nn.Linear(512, 100)], torch.randn(20, 512)
    rows[:, 7] *= 50
    rows[3] *= 1000
    layer, expected = int8.Int8Linear(linears), torch.cat([linear(rows) for linear in linears], 1)
    layer.pack_weights(create_kernel, thread_limits=ThreadLimits(2, 2))
    assert ((layer(rows) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.03
    assert all(torch.equal(layer(rows[:count]), layer(rows)[:count]) for count in (1, 3, 7))
    assert layer(rows.view(2, 10, 512)).shape == (2, 10, 356)


def test_kernels_agree():
    torch.manual_seed(0)
    weights, rows = int8.quantize_weights([torch.randn(96, 2048)]), torch.randint(-63, 64, (5, 2048)) / 63
    expected = rows @ (weights["values"] * weights["scales"][:, None]).T
    for create_kernel in (int8.create_fbgemm_kernel, int8.create_onednn_kernel):
        torch.testing.assert_close(create_kernel(**weights)(rows.clone()), expected, atol=1e-3, rtol=1e-4)


def test_second_load_converts_nothing_and_gives_the_same_result(checkpoint, conversions, monkeypatch):
    expected = compute_logits(checkpoint)
    conversions.clear()
    assert torch.equal(compute_logits(checkpoint), expected)
    assert not conversions
    monkeypatch.setattr(int8, "LARGE_PARAMETER_COUNT", 10**9)  # No cache, and a float32 embedding table.
    torch.testing.assert_close(compute_logits(checkpoint), expected, atol=0.3, rtol=0)


def test_truncated_file_is_replaced(checkpoint, conversions):
    expected = compute_logits(checkpoint)
    [path] = checkpoint.parent.glob("cache/int8/*/lm_head.safetensors")
    os.truncate(path, path.stat().st_size // 2)
    conversions.clear()
    for _ in range(2):
        assert torch.equal(compute_logits(checkpoint), expected)
    assert len(conversions) == 1
    assert not list(path.parent.glob("*.partial"))


def test_changed_checkpoint_is_converted_again(checkpoint):
    original = compute_logits(checkpoint)
    model = build_model()
    model.lm_head.weight.data *= -1
    model.save_pretrained(checkpoint)
    torch.testing.assert_close(compute_logits(checkpoint), -original, atol=1e-3, rtol=0)


def test_unwritable_cache_is_reported_and_the_model_still_loads(checkpoint, caplog):
    (checkpoint.parent / "cache").write_text("not a directory")
    assert compute_logits(checkpoint).isfinite().all()
    assert "converted at every start" in caplog.text


async def test_sharing_a_pass_changes_no_bit_of_the_result(checkpoint):
    model = load_model(checkpoint, PACKED_ATTENTION)
    assert int8.is_batch_invariant(model)
    executor = HardwareConfig().create_executor("test")
    runner = CausalRunner(model, tiny_models.HEADS, 8, 256, executor, is_batch_invariant=True)
    batches = record_batches(runner)
    alone, together = (
        [create_state(generate_prompt(9 + 7 * seed, seed), stream=f"{name} {seed}") for seed in range(3)]
        for name in ("alone", "together")
    )
    for state in alone:
        await run_to_completion(runner, state)
    await asyncio.gather(*(run_to_completion(runner, state) for state in together))
    assert max(len(batch.sequences) for batch in batches) == 3
    assert [(state.output, state.log_probs) for state in together] == [(s.output, s.log_probs) for s in alone]


@pytest.mark.parametrize(
    ("runnable_count", "team_size", "expected"),
    [(1, 1, 8), (8, 8, 8), (3, 1, 6), (10, 8, 6), (40, 1, 4), (0, 8, 8), (None, 1, 4)],
)
def test_thread_count_leaves_a_core_to_each_other_runnable_thread(runnable_count, team_size, expected):
    assert idle_cores.choose_thread_count(ThreadLimits(4, 8), runnable_count, team_size) == expected


def test_thread_count_is_restored_after_an_operation():
    original_count = torch.get_num_threads()
    with idle_cores.use_idle_cores(ThreadLimits(5, 5)):
        assert torch.get_num_threads() == 5
    assert torch.get_num_threads() == original_count
