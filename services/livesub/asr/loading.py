"""Selects and loads a recogniser. Back ends are imported lazily: they need different versions of transformers."""

from collections.abc import Sequence
from pathlib import Path

from livesub.asr.recogniser import Recogniser
from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.models import hub
from livesub.models.catalogue import SpeechEntry, TranslatorEntry, load_catalogue, resolve_entry
from livesub.models.hardware_config import HardwareConfig
from livesub.models.machine_speed import get_core_speed
from livesub.models.model_loader import MODEL_LOAD_LOCK, run_in_background
from livesub.models.qwen import checkpoints
from livesub.text.languages import AUTO, SOURCE

# Of the machine's capacity: all of a session's models, and the least and the most for its recogniser.
MAX_TOTAL_SHARE, MIN_RECOGNISER_SHARE, MAX_RECOGNISER_SHARE = 0.85, 0.25, 0.6
BATCHED_LANGUAGE_COST = 0.4  # Of each further language of a translator, relative to the first.


def select_model(settings: Settings, source: str, *targets: str) -> tuple[SpeechEntry, Path]:
    """`source` has the comma-separated languages that may be spoken, and `targets` those of the session."""
    entries, sources = load_catalogue().recogniser, source.split(",")
    if settings.asr_model:
        entry = resolve_entry(settings.asr_model, entries, SpeechEntry)
        return hub.fetch_first_available("recogniser", [entry], "as named")
    defaults, reason = checkpoints.list_default_entries(settings, entries)
    candidates = [entry for entry in defaults if all(map(entry.supports_language, sources))]
    if any(entry.cpu_cost for entry in candidates) and not (hardware := HardwareConfig.from_settings(settings)).gpu_gib:
        speed = get_core_speed(hardware)
        capacity = speed * hardware.cores
        spare = MAX_TOTAL_SHARE * capacity - _estimate_translator_cost(settings, hardware, sources[0], targets)
        budget = min(max(spare, MIN_RECOGNISER_SHARE * capacity), MAX_RECOGNISER_SHARE * capacity)
        candidates = [entry for entry in candidates if entry.cpu_cost <= budget] or candidates[-1:]
        reason += f" of speed {speed}"
    return hub.fetch_first_available("recogniser", candidates, reason)


def _estimate_translator_cost(
    settings: Settings, hardware: HardwareConfig, source: str, targets: Sequence[str]
) -> float:
    source, entries, costs = "en" if source == AUTO else source, load_catalogue().translator, dict[str, float]()
    for target in sorted(set(targets) - {source, SOURCE}):
        named = [resolve_entry(settings.mt_model, entries, TranslatorEntry)] if settings.mt_model else []
        for entry in (named or hardware.list_default_translators(source, target))[:1]:
            factor = BATCHED_LANGUAGE_COST if entry.name in costs else 1
            costs[entry.name] = costs.get(entry.name, 0) + factor * entry.cpu_cost
    return sum(costs.values())


async def load_model(settings: Settings, entry: SpeechEntry, directory: Path) -> Recogniser:
    return await run_in_background(lambda: _build_recogniser(settings, entry.name, directory))


def _build_recogniser(settings: Settings, name: str, directory: Path) -> Recogniser:
    hardware = HardwareConfig.from_settings(settings)
    match checkpoints.read_model_type(settings, name, directory):
        case "whisper":
            with MODEL_LOAD_LOCK:
                from livesub.asr.whisper import WhisperRecogniser
            return WhisperRecogniser(name, directory, hardware)
        case "qwen3_asr" if settings.asr_backend == "qwen-asr":
            from livesub.asr.qwen_reference import ReferenceRecogniser

            return ReferenceRecogniser.from_checkpoint(name, directory, hardware)
        case "qwen3_asr":
            with MODEL_LOAD_LOCK:
                from livesub.asr.qwen import QwenRecogniser
            return QwenRecogniser.from_checkpoint(name, directory, hardware, settings.cache_slots)
        case model_type:
            raise UsageError(f"{name} is a {model_type} model, not a recogniser that livesub can run")
