"""Translates a data set with one configuration and scores it. Results are saved per recording, so a run can resume."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tqdm import tqdm

from livesub.api import Livesub
from livesub.config.settings import Settings
from livesub.evaluation.dataset import Dataset, DatasetRecording
from livesub.evaluation.log import build_log_record
from livesub.evaluation.scores import Scores, score_log, write_references
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.models.model_loader import run_in_background
from livesub.runtime.atomic_file import write_atomically
from livesub.runtime.tasks import run_concurrently
from livesub.text.languages import uses_spaces

type Result = dict[str, Any]

SWEEP_SETTINGS = ("policy", "latency", "chunk_ms")
_MODEL_SETTINGS = (
    "asr_model",
    "aligner_model",
    "mt_model",
    "engine",
    "asr_backend",
    "precision",
    "device",
    "keep_target_cache",
)
MAX_CONCURRENT_RECORDINGS = 16  # Their drafts share passes of the model.


@dataclass(frozen=True)
class EvaluationRun:
    dataset: Dataset
    settings: Settings
    lang: str
    from_audio: bool
    realtime: bool
    output_directory: Path
    translator_id: str  # The translator's name and heads.

    @property
    def name(self) -> str:
        settings = self.settings
        rule = "sentence" if settings.latency == "sentence" else f"{settings.policy} {settings.latency}"
        return f"{rule} {settings.chunk_ms} ms" if settings.chunk_ms else rule

    @property
    def directory(self) -> Path:
        """Includes a digest of the configuration, so that a run does not resume from another's results."""
        identity = (
            self.settings.model_dump(include={"source", *SWEEP_SETTINGS, *_MODEL_SETTINGS}),
            self.dataset.directory.resolve(),
            self.from_audio,
            self.realtime,
            self.translator_id,
            [path and path.read_bytes() for path in (self.settings.glossary, self.settings.blocklist)],
            version("livesub"),
        )
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
        return self.output_directory / "-".join([self.lang, *self.name.replace(":", "").split(), digest])

    async def translate_and_score(self, livesub: Livesub, comet_sources: list[str] | None) -> tuple[Result, Scores]:
        dataset, source_lang, log_path = self.dataset, self.settings.source, self.directory / "instances.jsonl"
        records = await self._collect_records(livesub)
        log_path.write_text("".join(json.dumps(record) + "\n" for record in records))
        write_references(dataset, self.lang, self.directory)
        scores = await run_in_background(lambda: score_log(self.directory, log_path, self.lang, comet_sources))
        result: Result = {"lang": self.lang, "run": self.name, **scores.metrics}
        if self.from_audio and dataset.has_reference(source_lang):
            pairs = (
                (" ".join(dataset.read_reference(source_lang, [recording])), record["transcript"])
                for recording, record in zip(dataset.recordings, records, strict=True)
            )
            result["word_error"] = compute_word_error_rate(*pairs)
        stop_reasons = sum((Counter(record["stop_reasons"]) for record in records), Counter())
        result["erasure"] = sum(record["erased"] for record in records)
        return result | {"stop_reasons": dict(stop_reasons.most_common()), "log": str(log_path)}, scores

    async def _collect_records(self, livesub: Livesub) -> list[dict[str, Any]]:
        """Return a log record per recording, translating only those with no saved record."""
        records_directory = self.directory / "talks"
        # A stream that loses its cache slot is recomputed, which would make the text depend on timing.
        limit = (
            1
            if self.realtime
            else min(MAX_CONCURRENT_RECORDINGS, self.settings.cache_slots, self.settings.max_sessions)
        )
        paths = [records_directory / f"{recording.segment_indices.start}.json" for recording in self.dataset.recordings]
        queue = iter(zip(self.dataset.recordings, paths, strict=True))

        async def translate_recordings() -> None:
            for recording, path in queue:
                if not path.is_file():
                    write_atomically(path, json.dumps(await self._translate_recording(livesub, recording)).encode())
                progress.update()

        with tqdm(desc=f"{self.lang} {self.name}", total=len(paths), leave=False) as progress:
            await run_concurrently(*(translate_recordings() for _ in range(limit)))
        return [json.loads(path.read_bytes()) for path in paths]

    async def _translate_recording(self, livesub: Livesub, recording: DatasetRecording) -> dict[str, Any]:
        dataset, source_lang, stop_reasons = self.dataset, self.settings.source, Counter[str]()
        translation = livesub.translate(
            dataset.get_audio_path(recording) if self.from_audio else dataset.read_timed_words(recording, source_lang),
            [self.lang, source_lang] if self.from_audio else [self.lang],
            realtime=self.realtime,
            on_verdict=lambda _, verdict: stop_reasons.update([verdict.stop_reason]),
            **{name: getattr(self.settings, name) for name in SWEEP_SETTINGS},
        )
        commits = [commit async for commit in translation]
        last_segment = dataset.segments[recording.segment_indices[-1]]
        end_ms = round((last_segment.offset + last_segment.duration) * 1000)
        length_ms = max([end_ms, *(commit.audio_ms for commit in commits)])
        target_commits = [commit for commit in commits if commit.lang == self.lang]
        transcript = "".join(commit.text for commit in commits if commit.lang == source_lang)
        record = build_log_record(recording.name, length_ms, target_commits, uses_spaces(self.lang), self.realtime)
        return record | {"stop_reasons": stop_reasons, "transcript": transcript}
