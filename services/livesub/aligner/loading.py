"""Selects and loads a forced aligner. Back ends are imported lazily: they need different versions of transformers."""

from pathlib import Path

from livesub.aligner.forced_aligner import ForcedAligner, NoAlignerError
from livesub.config.settings import Settings
from livesub.errors import LivesubError, UsageError
from livesub.models import hub
from livesub.models.catalogue import SpeechEntry, load_catalogue, resolve_entry
from livesub.models.hardware_config import HardwareConfig
from livesub.models.model_loader import MODEL_LOAD_LOCK, run_in_background
from livesub.models.qwen import checkpoints


def select_model(settings: Settings, lang: str) -> tuple[SpeechEntry, Path]:
    entries = load_catalogue().aligner
    if settings.aligner_model:
        entry = resolve_entry(settings.aligner_model, entries, SpeechEntry)
        return hub.fetch_first_available("aligner", [entry], "as named")
    defaults, reason = checkpoints.list_default_entries(settings, entries)
    if not defaults:
        raise NoAlignerError("no aligner in the catalogue fits this machine, and --aligner-model is not set")
    if not (candidates := [entry for entry in defaults if entry.supports_language(lang)]):
        raise NoAlignerError("no aligner in the catalogue covers it")
    try:
        return hub.fetch_first_available("aligner", candidates, reason)
    except LivesubError as error:
        raise NoAlignerError(str(error)) from error


async def load_model(settings: Settings, entry: SpeechEntry, directory: Path) -> ForcedAligner:
    return await run_in_background(lambda: _build_aligner(settings, entry.name, directory))


def _build_aligner(settings: Settings, name: str, directory: Path) -> ForcedAligner:
    if (model_type := checkpoints.read_model_type(settings, name, directory)) != "qwen3_forced_aligner":
        raise UsageError(f"{name} is a {model_type} model, not a forced aligner that livesub can run")
    hardware = HardwareConfig.from_settings(settings)
    if settings.asr_backend == "qwen-asr":
        from livesub.aligner.qwen_reference import ReferenceAligner

        return ReferenceAligner.from_checkpoint(name, directory, hardware)
    with MODEL_LOAD_LOCK:
        from livesub.aligner.qwen import QwenAligner
    return QwenAligner.from_checkpoint(name, directory, hardware)
