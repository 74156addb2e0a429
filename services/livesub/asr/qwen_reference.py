"""Qwen3-ASR through the official `qwen-asr` package, without batching or prefix forcing."""

from pathlib import Path
from typing import Any, Self

from rapidfuzz.distance import Levenshtein

from livesub.asr.biasing import transcribe_with_biasing
from livesub.asr.recogniser import Hypothesis, Utterance, build_words
from livesub.messages.audio import SAMPLE_RATE, Samples
from livesub.models.hardware_config import HardwareConfig
from livesub.models.qwen.checkpoints import load_reference_model
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.languages import get_language_name, parse_language
from livesub.text.words import split_words


class ReferenceRecogniser:
    """`model` is a `qwen_asr.Qwen3ASRModel`."""

    needs_aligner = True
    window_ms = None

    def __init__(self, name: str, model: Any, executor: ThreadExecutor) -> None:
        self.name, self._model, self._executor = name, model, executor

    @classmethod
    def from_checkpoint(cls, name: str, directory: Path, hardware: HardwareConfig) -> Self:
        return cls(name, load_reference_model("Qwen3ASRModel", directory, hardware), hardware.create_executor(name))

    def supports_language(self, lang: str) -> bool:
        return get_language_name(lang) in self._model.get_supported_languages()

    async def detect_language(self, samples: Samples) -> dict[str, float]:
        (result,) = await self._executor.run_job(lambda: self._model.transcribe((samples, SAMPLE_RATE)))
        return {parse_language(name): 1.0} if (name := str(result.language).partition(",")[0]) else {}

    async def transcribe_utterance(self, utterance: Utterance) -> Hypothesis:
        return await transcribe_with_biasing(
            utterance, lambda attempt: self._executor.run_job(lambda: self._compute_hypothesis(attempt))
        )

    def _compute_hypothesis(self, utterance: Utterance) -> Hypothesis:
        self._model.max_new_tokens = utterance.max_tokens
        (result,) = self._model.transcribe(
            (utterance.samples, SAMPLE_RATE),
            context=", ".join(utterance.terms).replace("<", " "),  # Every special token starts with "<".
            language=get_language_name(utterance.lang),
        )
        text = strip_stable_prefix(utterance.stable, result.text.replace("\ufffd", ""))
        words = build_words(utterance.stable, text, len(utterance.samples))
        # The package returns no probabilities, and the last word's audio may be truncated.
        return Hypothesis(words, uncertainties=[0] * (len(words) - 1) + [0.5])


def strip_stable_prefix(stable: str, text: str) -> str:
    """Remove from `text` the leading words with the smallest edit distance to `stable`."""
    words, stable_key, stable_count = split_words(text), _normalize_text(stable), len(split_words(stable))

    def compute_cost(word_count: int) -> tuple[int, int]:
        distance = Levenshtein.distance(stable_key, _normalize_text("".join(words[:word_count])))
        return distance, abs(word_count - stable_count)

    return "".join(words[min(range(len(words) + 1), key=compute_cost) :])


def _normalize_text(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
