"""Qwen's speech models come in two layouts: `-hf` for transformers, and the original for `qwen-asr`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.models.catalogue import SpeechEntry
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK, import_lazily


def list_default_entries(settings: Settings, entries: Sequence[SpeechEntry]) -> tuple[list[SpeechEntry], str]:
    """Return the entries to try when no model is named, and the reason to log."""
    if settings.asr_backend == "qwen-asr":
        qwen = [entry for entry in entries if entry.name.startswith("Qwen/")]
        originals = [entry.model_copy(update={"name": entry.name.removesuffix("-hf")}) for entry in qwen]
        return originals, "first choice for qwen-asr"
    hardware = HardwareConfig.from_settings(settings)
    return [entry for entry in entries if hardware.can_run_model(entry)], f"first choice for {hardware}"


def read_model_type(settings: Settings, name: str, directory: Path) -> str:
    """Return the model type, or `qwen3_forced_aligner`. Raise if the layout belongs to the other back end."""
    config = json.loads((directory / "config.json").read_bytes())
    thinker_config = config.get("thinker_config")
    if thinker_config and settings.asr_backend != "qwen-asr":
        raise UsageError(f"{name} is in Qwen's original layout: use its -hf variant, or --asr-backend qwen-asr")
    if not thinker_config and settings.asr_backend == "qwen-asr":
        raise UsageError(f"qwen-asr cannot run {name}: it needs one of Qwen's original checkpoints, without -hf")
    if "Qwen3ASRForTokenClassification" in (config.get("architectures") or ()) or (
        thinker_config and "forced_aligner" in thinker_config.get("model_type", "")
    ):
        return "qwen3_forced_aligner"
    return str(config.get("model_type"))


def load_reference_model(class_name: str, directory: Path, hardware: HardwareConfig) -> Any:
    """Load the class `class_name` of the `qwen_asr` package."""
    try:
        package = import_lazily("qwen_asr")
    except ImportError as error:
        raise UsageError(f"--asr-backend qwen-asr needs an environment with that package: {error}") from error
    transformers_logging.set_verbosity_error()  # It would warn on every utterance.
    dtype = torch.bfloat16 if hardware.precision == "bfloat16" else torch.float32
    with MODEL_LOAD_LOCK:
        return getattr(package, class_name).from_pretrained(str(directory), dtype=dtype, device_map=hardware.device)
