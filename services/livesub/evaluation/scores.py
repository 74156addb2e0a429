"""Quality and lag metrics, computed by OmniSTEval."""

import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from omnisteval import YAALScorer, evaluate_instances, resegment
from omnisteval.io import load_resegmentation_inputs
from sacrebleu import BLEU

from livesub.errors import UsageError
from livesub.evaluation.dataset import Dataset
from livesub.text.languages import uses_spaces

COMET_MODEL = "Unbabel/XCOMET-XL"
_SEGMENTS_FILE, _REFERENCE_FILE = "segments.yaml", "reference.txt"
# OmniSTEval's key for each metric, and the key in results.json.
_METRIC_KEYS = {
    "bleu": "bleu",
    "chrf": "chrf",
    "comet": "xcomet_xl",
    "long_yaal": "longyaal_ms",
    "ca_long_yaal": "longyaal_real_ms",
}


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    # Per sentence, for the bootstrap. A sentence with no output has a lag of NaN.
    bleu_counts: list[list[int]]
    lags_ms: list[float]


def write_references(dataset: Dataset, lang: str, directory: Path) -> None:
    """Write the segments and the reference of the selected recordings in OmniSTEval's input format."""
    directory.mkdir(parents=True, exist_ok=True)
    segments = [segment.model_dump() for segment in dataset.selected_segments]
    (directory / _SEGMENTS_FILE).write_text(yaml.safe_dump(segments, default_flow_style=None), "utf-8")
    reference = dataset.read_reference(lang, None, "references.txt")
    (directory / _REFERENCE_FILE).write_text("\n".join(reference) + "\n", "utf-8")


def score_log(directory: Path, log_path: Path, lang: str, comet_sources: list[str] | None) -> Scores:
    """Score `log_path` against the references in `directory`. With `comet_sources`, also compute XCOMET-XL."""
    # OmniSTEval forks, which deadlocks in a process that has threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_compute_scores, directory, log_path, lang, comet_sources).result()


def _compute_scores(directory: Path, log_path: Path, lang: str, comet_sources: list[str] | None) -> Scores:
    logging.disable(logging.WARNING)
    by_character = not uses_spaces(lang)
    tokenizer = "zh" if lang == "zh" else "char" if by_character else "13a"
    try:
        # SimulEval's `elapsed` adds the cumulative computing time to each delay, which OmniSTEval can undo.
        from_simuleval = "prediction_length" in json.loads(log_path.read_text("utf-8").partition("\n")[0])
        inputs = load_resegmentation_inputs(
            str(directory / _SEGMENTS_FILE), None, str(directory / _REFERENCE_FILE), str(log_path), "jsonl",
            by_character, fix_emission_ca_flag=from_simuleval,
        )  # fmt: skip
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise UsageError(f"cannot score {log_path}: {error}") from None
    sentences, _ = resegment(*inputs, char_level=by_character, lang=None if by_character else lang)
    values, *_ = evaluate_instances(
        sentences,
        bleu_tokenizer=tokenizer,
        compute_comet=bool(comet_sources),
        comet_model=COMET_MODEL,
        source_sentences=comet_sources,
    )
    metrics = {result_key: float(values[key]) for key, result_key in _METRIC_KEYS.items() if key in values}
    if word_lags := [lag for sentence in sentences for lag in _compute_word_lags(sentence)]:
        metrics["lag_p95_ms"] = float(np.percentile(word_lags, 95))
    bleu, yaal = BLEU(tokenize=tokenizer, effective_order=True), YAALScorer(is_longform=True)
    bleu_scores = [bleu.sentence_score(sentence.prediction, [sentence.reference]) for sentence in sentences]
    lags = [yaal.compute(sentence) if sentence.emission_cu else None for sentence in sentences]
    counts = [[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in bleu_scores]
    return Scores(metrics, counts, [np.nan if lag is None else lag for lag in lags])


def _compute_word_lags(sentence: Any) -> list[float]:
    """Return the terms that LongYAAL averages, including those after the end of the recording."""
    delays = sentence.emission_cu or []
    step = sentence.source_length / max(len(delays), sentence.reference_length, 1)
    return [delay - index * step for index, delay in enumerate(delays)]
