"""GPU defaults, checked without a GPU."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import livesub
from livesub.config.settings import Settings
from livesub.models.accel import cuda_graphs
from livesub.models.catalogue import CatalogueEntry
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.runtime.thread_executor import ThreadExecutor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("capability", "requested", "expected"),
    [((7, 5), None, "float32"), ((7, 5), "bfloat16", "bfloat16"), ((8, 0), None, "bfloat16")],
)
def test_bfloat16_is_the_default_only_where_it_is_native(monkeypatch, capability, requested, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=15 * 2**30))
    hardware = HardwareConfig.from_settings(Settings(precision=requested))
    assert hardware.precision == expected
    assert hardware.can_run_model(CatalogueEntry(name="small", gpu_gib=10))
    assert hardware.can_run_model(CatalogueEntry(name="large", gpu_gib=14)) == (expected == "bfloat16")


def test_gpu_threads_do_not_use_cudnn_attention(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda _: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    executor = HardwareConfig("cuda").create_executor("test")
    assert not executor.submit_job(torch.backends.cuda.cudnn_sdp_enabled).result()


def test_device_wide_operations_and_captures_are_confined_to_one_module():
    pattern = re.compile(r"torch\.(cuda|accelerator)\.(synchronize|empty_cache|graph)\(|capture_begin")
    paths = [path for path in Path(livesub.__file__).parent.rglob("*.py") if pattern.search(path.read_text())]
    assert paths == [Path(cuda_graphs.__file__)]


def test_cached_memory_is_not_released_while_another_thread_holds_the_load_lock(monkeypatch):
    calls, executor = [], ThreadExecutor("test")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(None))
    with MODEL_LOAD_LOCK:
        executor.submit_job(lambda: cuda_graphs.release_cached_memory(blocking=False)).result()
        release = executor.submit_job(HardwareConfig("cuda").release_memory)
        with pytest.raises(TimeoutError):
            release.result(timeout=0.5)
        assert not calls
    release.result()
    assert len(calls) == 1
