"""The engine arguments, as vLLM itself interprets them."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs
from vllm.config import AttentionConfig
from vllm.platforms.interface import DeviceCapability

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.models.hardware_config import HardwareConfig
from livesub.mt_engine.vllm.options import SUPPORTED_BACKENDS, build_engine_args, check_attention_backend


@pytest.fixture
def build_gpu_args(gemma_directory, monkeypatch):
    def build_args(capability=(9, 0), **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "get_device_capability", lambda: capability)
            patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**36))
            settings = Settings(**options)
            arguments = build_engine_args(
                gemma_directory, [], HardwareConfig.from_settings(settings), settings, 128, {}
            )
        return EngineArgs(**arguments)

    return build_args


@pytest.mark.parametrize(("cuda_graphs", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_cuda_graphs_and_precision_settings_reach_vllm(build_gpu_args, cuda_graphs, precision):
    arguments = build_gpu_args(cuda_graphs=cuda_graphs, precision=precision)
    assert (arguments.enforce_eager, arguments.dtype) == (not cuda_graphs, precision)


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)])
def test_preferred_attention_backend_is_supported_on_every_gpu(build_gpu_args, capability, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", SimpleNamespace())  # It needs the NVIDIA driver.
    from vllm.platforms.cuda import _get_backend_priorities

    requested = AttentionConfig(backend=build_gpu_args(capability).attention_backend).backend
    backend = requested or _get_backend_priorities(False, DeviceCapability(*capability))[0]
    assert backend.name in SUPPORTED_BACKENDS


def test_unsupported_attention_backend_is_rejected():
    with pytest.raises(UsageError, match="FLASHINFER back end: use --engine torch"):
        check_attention_backend("FLASHINFER")


def test_cpu_is_rejected(gemma_directory):
    with pytest.raises(UsageError, match="needs an NVIDIA GPU"):
        build_engine_args(gemma_directory, [], HardwareConfig(), Settings(), 128, {})
