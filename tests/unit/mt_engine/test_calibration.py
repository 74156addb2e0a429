"""The parts of calibration that need no model: sentence pairs, scoring, heat maps and head files."""

import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from livesub.errors import UsageError
from livesub.mt_engine.calibration.heat_map import render_heat_map
from livesub.mt_engine.calibration.scoring import AttentionSample, compute_accuracy, rank_heads
from livesub.mt_engine.calibration.sentence_pairs import load_builtin_pairs, read_pairs
from livesub.mt_engine.head_file import HeadFile

ROWS = 'The red house .\tDas rote Haus .\t1-1 2-2 0p0\nHe said "no" .\tEr sagte "nein" .\t2-2\n'


def list_linked_words(pair):
    return [(pair.source[slice(*source)], pair.target[slice(*target)]) for source, target in pair.links]


def test_builtin_pairs_are_fully_linked():
    for source, target in itertools.product(("en", "de", "fr", "it", "zh"), repeat=2):
        for pair, identity in zip(load_builtin_pairs(source, target), load_builtin_pairs(source, source), strict=True):
            assert len(pair.links) == len(identity.links) >= 5
            assert "{" not in pair.source + pair.target
    assert list_linked_words(load_builtin_pairs("de", "zh")[0])[0] == ("Bürgermeister", "市长")


@pytest.mark.parametrize(
    "content",
    [
        ROWS,
        "\ufeffMy sentences\n\nEnglish\tGerman\tLinks\n" + ROWS.replace("\n", "\t\r\n\r\n"),
        ROWS.replace("\t", " ||| "),
        ROWS.replace('He said "no" .', '"He said ""no"" ."'),
    ],
)
def test_parallel_text_is_parsed_in_each_supported_format(tmp_path, content):
    (path := tmp_path / "text.tsv").write_text(content, newline="")
    first, second = read_pairs(path, "en", "de")
    assert (first.target, list_linked_words(first)) == ("Das rote Haus.", [("red", "rote"), ("house", "Haus")])
    assert list_linked_words(second) == [('"no"', '"nein"')]


@pytest.mark.parametrize(
    ("row", "message"),
    [("a b\tc d\t2-0", "line 3: link 2-0 is past"), ("a b\tc d\tx", "not a link"), ("a b", "line 3")],
)
def test_invalid_row_is_reported(tmp_path, row, message):
    (path := tmp_path / "text.tsv").write_text(ROWS + row)
    with pytest.raises(UsageError, match=message):
        read_pairs(path, "en", "de")


def test_ranking_finds_synthetic_alignment_heads():
    rng, samples = np.random.default_rng(0), []
    for _ in range(20):
        correct_columns, attention = np.eye(10, dtype=bool), rng.random((2, 10, 30, 10)).astype(np.float16)
        attention[1][:, [4, 17]] += correct_columns[:, None]
        samples.append(AttentionSample({"predicting": attention[0], "own": attention[1]}, correct_columns))
    ranking = rank_heads(samples)
    assert (ranking.query, ranking.best_indices, ranking.stable) == ("own", [4, 17], True)
    assert compute_accuracy(samples, "own", [4, 17]) == 1
    assert compute_accuracy(samples, "predicting", [4, 17]) < 0.3


def test_heat_map_title_is_escaped():
    assert ElementTree.fromstring(render_heat_map("<b>&", [(0, 0)], [0.5], [])).find("{*}text").text == "<b>&"


def test_invalid_head_file_is_rejected(tmp_path):
    path, pairs = tmp_path / "heads.json", {"en-de": {"query": "own", "heads": [[40, 1]]}}
    path.write_text(json.dumps({"format": 1, "model": "other", "pairs": pairs}))
    with pytest.raises(UsageError, match=r"head 40\.1 is not in"):
        HeadFile.read_file(path).validate_shape(6, 8)
    path.write_text("{}")
    with pytest.raises(UsageError, match="not a head file: format"):
        HeadFile.read_file(path)
