"""Qwen3-ForcedAligner through the official `qwen-asr` package, without batching."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from livesub.aligner.forced_aligner import AlignedWord
from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.models.hardware_config import HardwareConfig
from livesub.models.qwen.checkpoints import load_reference_model
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.languages import get_language_name


class ReferenceAligner:
    """`model` is a `qwen_asr.Qwen3ForcedAligner`."""

    def __init__(self, name: str, model: Any, executor: ThreadExecutor) -> None:
        self.name, self._model, self._executor = name, model, executor

    @classmethod
    def from_checkpoint(cls, name: str, directory: Path, hardware: HardwareConfig) -> Self:
        return cls(
            name, load_reference_model("Qwen3ForcedAligner", directory, hardware), hardware.create_executor(name)
        )

    def supports_language(self, lang: str) -> bool:
        languages = self._model.get_supported_languages()
        return languages is None or get_language_name(lang).lower() in languages

    async def align_words(self, samples: Samples, lang: str, words: Sequence[str], live: bool) -> list[AlignedWord]:
        (items,) = await self._executor.run_job(
            lambda: self._model.align((samples, SAMPLE_RATE), "".join(words), get_language_name(lang))
        )
        return [AlignedWord(item.text, round(item.start_time * 1000), round(item.end_time * 1000)) for item in items]
