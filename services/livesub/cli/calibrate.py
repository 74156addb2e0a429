"""`livesub calibrate`."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.mt_engine.calibration.heat_map import render_heat_map
from livesub.mt_engine.calibration.scoring import QUERIES, TOP_HEAD_COUNT, compute_accuracy
from livesub.mt_engine.calibration.sentence_pairs import read_pairs
from livesub.mt_engine.head_file import HeadFile, HeadSet
from livesub.v1.messages_pb2 import LanguagePair

if TYPE_CHECKING:
    from livesub.mt_engine.calibration.calibrate import Calibration


async def run_calibration(arguments: Namespace, settings: Settings) -> None:
    source = settings.source
    if not settings.to or source in settings.to:
        raise UsageError("--to must name a target language other than the source, as in --to de")
    if arguments.text and len(settings.to) > 1:
        raise UsageError("--text accepts only one target language")
    if arguments.check and not arguments.text:
        raise UsageError("--check requires --text, with gold links")
    sentence_pairs = read_pairs(arguments.text, source, settings.to[0])[: arguments.limit] if arguments.text else None

    # These import torch, which would delay the usage errors above.
    from livesub.mt_engine import loading
    from livesub.mt_engine.calibration.calibrate import Calibration

    loaded_name = None
    for target in settings.to:
        entry, directory, _ = loading.select_model(settings, source, target)
        if entry.name != loaded_name:
            translator, heads = await loading.load_for_calibration(settings, entry, directory)
            loaded_name = entry.name
        pair = LanguagePair(source_lang=source, target_lang=target)
        calibration = await Calibration.collect_samples(translator, heads, pair, sentence_pairs)
        if arguments.check:
            if not (head_file := loading.find_head_file(settings, entry)):
                raise UsageError(f"{entry.name} has no head file to check")
            _print_accuracy(calibration, head_file.get_head_set(source, target))
        else:
            path = arguments.output or HeadFile.get_path(entry.name, settings.heads_dir)
            base_file = None if arguments.output else loading.find_head_file(settings, entry)
            _save_heads(calibration, entry.name, f"{source}-{target}", path, base_file)


def _save_heads(calibration: Calibration, model: str, pair: str, path: Path, base_file: HeadFile | None) -> None:
    """Write the heads of `pair` to `path`. Other pairs are kept from `path` if it exists, or else from `base_file`."""
    head_set, ranking = calibration.select_heads(model)
    if path.exists():
        base_file = HeadFile.read_file(path)
    HeadFile(format=1, model=model, pairs=(base_file.pairs if base_file else {}) | {pair: head_set}).write_file(path)
    heat_map_path = path.with_name(f"{path.stem}.{pair}.svg")
    title = f"{model}, {pair}: Translation Score"
    heat_map = render_heat_map(title, calibration.heads, ranking.scores.tolist(), head_set.heads)
    heat_map_path.write_text(heat_map, "utf-8")
    print(f"{pair}, by the {head_set.query} query:")
    for (layer, head), score in zip(head_set.heads, head_set.scores, strict=True):
        print(f"  layer {layer:2} head {head:2}  {score:.3f}")
    stability = "stable" if ranking.stable else "not stable"
    print(f"  {stability}: the two halves share {ranking.shared_head_count} of their top {TOP_HEAD_COUNT}")
    print(f"  wrote {path} and {heat_map_path.name}")


def _print_accuracy(calibration: Calibration, head_set: HeadSet) -> None:
    samples, heads = calibration.samples, calibration.heads
    head_indices = {"its heads": [heads.index(head) for head in head_set.heads], "all heads": range(len(heads))}
    token_count = sum(len(sample.correct_columns) for sample in samples)
    print(f"Accuracy on {token_count} linked tokens of {len(samples)} sentences:")
    for query in QUERIES:
        results = (f"{name} {compute_accuracy(samples, query, indices):.1%}" for name, indices in head_indices.items())
        print(f"  {query} query: {', '.join(results)}")
