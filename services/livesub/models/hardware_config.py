"""The device, precision and thread count to use, and loading weights accordingly."""

import gc
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers.utils import logging as transformers_logging

from livesub.config.settings import Settings, get_cache_directory
from livesub.errors import LivesubError, UsageError
from livesub.models.accel import int8
from livesub.models.accel.cuda_graphs import release_cached_memory
from livesub.models.accel.fused_linear import fuse_projections
from livesub.models.accel.idle_cores import ThreadLimits, set_thread_count
from livesub.models.accel.weight_cache import WeightCache
from livesub.models.catalogue import CatalogueEntry, TranslatorEntry, load_catalogue
from livesub.models.model_loader import MODEL_LOAD_LOCK
from livesub.runtime.thread_executor import ThreadExecutor

FLOAT32_MEMORY_FACTOR = 1.4  # `CatalogueEntry.gpu_gib` assumes bfloat16, and also counts working memory.


@dataclass(frozen=True)
class HardwareConfig:
    device: str = "cpu"
    precision: str = "float32"
    cores: int = 1
    gpu_gib: float = 0
    threads: int = 1  # Per model.
    max_threads: int = 1  # For the int8 products of a large model, while cores are idle.
    cache_directory: Path | None = None
    cuda_graphs: bool = True  # On a GPU: whether to use the Triton kernels and CUDA graphs.

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = settings.threads or max(1, cores // 2)
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("device is cuda, but PyTorch finds no GPU")
        if settings.device != "cpu" and torch.cuda.is_available():
            if settings.precision == "int8":
                raise UsageError("precision int8 is for CPUs only")
            if settings.gpu_share:
                torch.cuda.set_per_process_memory_fraction(settings.gpu_share)
            gib = torch.cuda.get_device_properties(0).total_memory / 2**30
            # Before compute capability 8.0, bfloat16 is emulated. float16 overflows in Gemma and T5.
            default_precision = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float32"
            return cls("cuda", settings.precision or default_precision, cores, gib, cuda_graphs=settings.cuda_graphs)
        if settings.precision == "int8" and not int8.is_supported():
            raise UsageError("precision int8 needs an x86 CPU")
        precision = settings.precision or ("int8" if int8.is_supported() else "float32")
        return cls("cpu", precision, cores, 0, threads, settings.threads or cores, get_cache_directory())

    def __str__(self) -> str:
        return f"a {self.gpu_gib:.0f} GiB GPU" if self.gpu_gib else f"{self.cores} CPU cores"

    def can_run_model(self, entry: CatalogueEntry) -> bool:
        if self.gpu_gib:
            factor = FLOAT32_MEMORY_FACTOR if (self.device, self.precision) == ("cuda", "float32") else 1
            return entry.gpu_gib is not None and entry.gpu_gib * factor <= self.gpu_gib
        return entry.cores is not None and entry.cores <= self.cores

    def list_default_translators(self, source: str, target: str) -> list[TranslatorEntry]:
        entries = load_catalogue().translator
        return [entry for entry in entries if self.can_run_model(entry) and entry.is_default_for(source, target)]

    def create_executor(self, name: str, threads: int | None = None) -> ThreadExecutor:
        """Create the thread on which one model runs."""
        executor = ThreadExecutor(name)
        executor.submit_job(lambda: set_thread_count(threads or self.threads))
        if self.device == "cuda":
            executor.submit_job(_configure_cuda_thread)
        return executor

    def release_memory(self) -> None:
        gc.collect()
        release_cached_memory()

    def load_model(self, model_class: Any, directory: Path, **options: Any) -> Any:
        transformers_logging.disable_progress_bar()
        transformers_logging.set_verbosity_error()
        dtype = "auto" if self.precision == "int8" else getattr(torch, self.precision)
        with MODEL_LOAD_LOCK:
            model, report = model_class.from_pretrained(directory, dtype=dtype, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):  # transformers would run on random weights instead.
            raise LivesubError(f"{directory} lacks {len(missing)} weights, such as {missing[0]}")
        return self.prepare_model(model, directory)

    def prepare_model(self, model: Any, checkpoint: Path | None = None) -> Any:
        model.to(self.device).requires_grad_(False)
        if self.precision == "int8":
            root = self.cache_directory
            cache = WeightCache(root / "int8", checkpoint) if root and checkpoint else None
            int8.quantize_model(model, ThreadLimits(self.threads, self.max_threads), cache)
        else:
            fuse_projections(model)
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()  # The model's thread uses another stream.
        return model


def _configure_cuda_thread() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())  # So that it does not wait for other models' kernels.
    # cuDNN's attention builds a plan for each new sequence length, and the lengths change with every chunk.
    torch.backends.cuda.enable_cudnn_sdp(False)
