"""vLLM's engine arguments and environment."""

import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.models.decoding.decoding_state import Head
from livesub.models.hardware_config import HardwareConfig
from livesub.mt_engine.vllm.messages import EngineArguments

VLLM_VERSION = "0.36.0"  # The worker depends on internals of this release.
SPECULATIVE_TOKENS = 8  # Per step.
SPECULATIVE_METHOD = "livesub_hint"
# The attention back ends that query and key capture supports. CPU_ATTN is used only by tests.
SUPPORTED_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN")
# By model type, the class that loads only the text model of a multimodal checkpoint.
TEXT_ARCHITECTURES = {"gemma4": "Gemma4ForCausalLM"}


def build_engine_args(
    directory: Path,
    heads: Sequence[Head],
    hardware: HardwareConfig,
    settings: Settings,
    context_length: int,
    overrides: EngineArguments,
) -> EngineArguments:
    if hardware.device != "cuda" and "worker_cls" not in overrides:
        raise UsageError("engine vllm needs an NVIDIA GPU; use --engine torch")
    architecture = TEXT_ARCHITECTURES.get(json.loads((directory / "config.json").read_bytes()).get("model_type"))
    # vLLM prefers FlashInfer on compute capability 10.x. Triton, unlike FlashAttention, supports float32.
    prefers_flashinfer = hardware.device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    return {
        "model": str(directory),
        "dtype": hardware.precision,
        "enforce_eager": not hardware.cuda_graphs,  # Disables both torch.compile and CUDA graphs.
        "attention_backend": "TRITON_ATTN" if prefers_flashinfer else None,
        "language_model_only": True,
        "hf_overrides": {"architectures": [architecture]} if architecture else {},
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # After the repetition penalty, as in the torch engine.
        "max_model_len": context_length,
        "max_num_seqs": settings.cache_slots,
        "max_num_batched_tokens": max(2048, settings.cache_slots * (SPECULATIVE_TOKENS + 1)),
        "enable_prefix_caching": True,
        "speculative_config": {"method": SPECULATIVE_METHOD, "num_speculative_tokens": SPECULATIVE_TOKENS},
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "distributed_executor_backend": "uni",
        "worker_cls": f"{__package__}.worker.QkCaptureWorker",
        "additional_config": {"heads": [list(head) for head in heads], "gpu_share": settings.gpu_share},
        # Attention is replayed between steps, so no later step may be in progress.
        "async_scheduling": False,
        # All layers share one block pool, and blocks outside a sliding window are not reused early.
        "disable_hybrid_kv_cache_manager": True,
        # The worker sizes the cache. These disable vLLM's sizing, which assumes exclusive use of the GPU.
        "kv_cache_memory_bytes": 1,
        "gpu_memory_utilization": 0.01,
        "enable_extensible_kv_cache": False,
    } | overrides


def build_environment(hardware: HardwareConfig, settings: Settings) -> dict[str, str]:
    return {
        "VLLM_LOGGING_LEVEL": "INFO" if settings.log_level == "debug" else "ERROR",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Greedy decoding does not need it.
        "TRITON_F32_DEFAULT": "ieee" if hardware.precision == "float32" else "tf32",
        **os.environ,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def check_installed_version() -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = "none"
    if version.partition("+")[0] != VLLM_VERSION:
        raise UsageError(f"engine vllm needs vLLM {VLLM_VERSION} and found {version}: pip install '.[gpu]' in livesub")


def check_attention_backend(name: str) -> None:
    if name not in SUPPORTED_BACKENDS:
        raise UsageError(f"attention capture does not support vLLM's {name} back end: use --engine torch")
