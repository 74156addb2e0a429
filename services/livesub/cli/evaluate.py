"""`livesub eval`."""

import itertools
import json
import logging
from argparse import Namespace
from collections import defaultdict
from importlib.util import find_spec

from livesub.errors import UsageError

if not all(map(find_spec, ("omnisteval", "matplotlib"))):
    raise UsageError("livesub eval requires the eval extra: pip install '.[eval]'")

from livesub import api
from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from livesub.evaluation.comparison import estimate_bleu_gain
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.draft_cache import add_draft_cache
from livesub.evaluation.plot import plot_curves
from livesub.evaluation.runs import SWEEP_SETTINGS, EvaluationRun, Result
from livesub.evaluation.scores import Scores, score_log, write_references

log = logging.getLogger(__name__)

_COLUMN_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "xcomet_xl": "XCOMET-XL",
    "longyaal_ms": "LongYAAL ms",
    "longyaal_real_ms": "real clock",
    "lag_p95_ms": "95th",
    "word_error": "word error",
    "erasure": "erasure",
}


async def run_evaluation(arguments: Namespace, settings: Settings) -> None:
    if not settings.to:
        raise UsageError("no target language: set --to, as in --to de")
    if arguments.realtime and arguments.cache_drafts:
        raise UsageError("--realtime conflicts with --cache-drafts: cached drafts would understate wall-clock lag")
    if arguments.comet and not find_spec("comet"):
        raise UsageError("--comet requires the comet extra: pip install '.[comet]'")
    dataset = Dataset(arguments.dataset, arguments.talks)
    comet_sources = dataset.read_reference(settings.source) if arguments.comet else None
    if arguments.log:
        write_references(dataset, settings.to[0], arguments.output)
        scores = score_log(arguments.output, arguments.log, settings.to[0], comet_sources)
        results = [{"lang": settings.to[0], "run": arguments.log.name, **scores.metrics}]
    else:
        results = await _run_sweeps(arguments, settings, dataset, comet_sources)
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1))
        results_by_lang = {lang: [result for result in results if result["lang"] == lang] for lang in settings.to}
        plot_curves(results_by_lang, arguments.output / "curves.png")
        log.info("logs, results.json and curves.png are in %s", arguments.output)
    print(json.dumps(results, indent=1) if arguments.json else _format_table(results))


def _expand_sweeps(settings: Settings, sweeps: list[str]) -> list[Settings]:
    """Return `settings` with each combination of the values in `sweeps`."""
    values_by_name = {}
    for sweep in sweeps:
        name, _, values = sweep.partition("=")
        if (name := name.strip().lower().replace("-", "_")) not in SWEEP_SETTINGS or not values:
            raise UsageError(f"--sweep {sweep}: expected policy, latency or chunk-ms, as in policy=paper,hold:2")
        values_by_name[name] = values.split(",")
    base_values = settings.model_dump(by_alias=True)
    return [
        Settings.validate_values(base_values | dict(zip(values_by_name, combination, strict=True)))
        for combination in itertools.product(*values_by_name.values())
    ]


async def _run_sweeps(
    arguments: Namespace, settings: Settings, dataset: Dataset, comet_sources: list[str] | None
) -> list[Result]:
    from_audio = arguments.input == "audio" if arguments.input else dataset.has_audio()
    variants = _expand_sweeps(settings, arguments.sweep)
    for lang in settings.to if from_audio else [*settings.to, settings.source]:
        dataset.read_reference(lang)  # Fail before any model loads.
    for recording in dataset.recordings if from_audio else []:
        dataset.get_audio_path(recording)
    arguments.output.mkdir(parents=True, exist_ok=True)

    container, results = ServiceContainer(settings), []
    generators = container.draft_generators
    if arguments.cache_drafts:
        cache_path, backend = (
            arguments.output / "drafts.sqlite",
            f"{settings.precision} {settings.device} {settings.engine}",
        )
        generators.wrap_model = lambda generator: add_draft_cache(generator, cache_path, backend)
    logging.getLogger(api.__name__).setLevel(logging.WARNING)
    async with api.Livesub(container) as livesub:
        for lang in settings.to:
            generator = await generators.get_model(settings.source, lang) if lang != settings.source else None
            translator_id = f"{generator.name} {generator.heads!r}" if generator else ""
            runs = (
                EvaluationRun(dataset, variant, lang, from_audio, arguments.realtime, arguments.output, translator_id)
                for variant in variants
            )
            unique_runs = {run.name: run for run in runs}.values()
            scored_runs = [(run, *await run.translate_and_score(livesub, comet_sources)) for run in unique_runs]
            _add_bleu_gains(scored_runs)
            results += [result for _, result, _ in scored_runs]
    return results


def _add_bleu_gains(scored_runs: list[tuple[EvaluationRun, Result, Scores]]) -> None:
    """Compare each run with the curve of the `hold:K` runs that have its chunk length."""
    curves = defaultdict[object, list[Scores]](list)
    for run, result, scores in sorted(scored_runs, key=lambda scored: not scored[0].name.startswith("hold")):
        curve = curves[run.settings.chunk_ms or run.settings.latency]
        if run.name.startswith("hold"):  # Sorted first, so each curve is complete before it is read.
            curve.append(scores)
        elif gain := estimate_bleu_gain(scores, curve):
            result["bleu_above_hold"] = dict(zip(("gain", "low", "high"), gain, strict=True))


def _format_table(results: list[Result]) -> str:
    keys = [key for key in _COLUMN_TITLES if any(key in result for result in results)]
    lines = [f"{'':28}" + "".join(f"{_COLUMN_TITLES[key]:>13}" for key in keys)]
    for result in results:
        cells = (f"{result.get(key, float('nan')):13.{0 if key == 'erasure' else 2}f}" for key in keys)
        lines.append(f"{result['lang']:4}{result['run']:24}" + "".join(cells))
        if gain := result.get("bleu_above_hold"):
            lines.append("      {gain:+.2f} BLEU on hold:K at this lag (95%: {low:+.2f} to {high:+.2f})".format(**gain))
        if reasons := result.get("stop_reasons"):
            lines.append("      stopped by " + ", ".join(f"{reason} {count}" for reason, count in reasons.items()))
    return "\n".join(lines)
