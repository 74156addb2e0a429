import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from livesub import Livesub
from livesub.errors import UsageError
from livesub.evaluation.comparison import estimate_bleu_gain
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.draft_cache import CachedDraftGenerator
from livesub.evaluation.log import build_log_record
from livesub.evaluation.scores import Scores
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.v1.messages_pb2 import Commit
from tests.support.processes import run_livesub
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container

ENGLISH = ["The city will open a new library in the spring.", "It has a large garden.", "The weather is cold today."]
GERMAN = [
    "Die Stadt wird im Frühjahr eine neue Bibliothek eröffnen.",
    "Sie hat einen großen Garten.",
    "Das Wetter ist heute kalt.",
]


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "set/ref").mkdir(parents=True)
    segments = [("a", 0, 5), ("a", 5.5, 3), ("b", 1, 3)]
    rows = [f"- {{wav: {name}.wav, offset: {offset}, duration: {length}}}\n" for name, offset, length in segments]
    (tmp_path / "set/audio-segments.yaml").write_text("".join(rows))
    (tmp_path / "set/ref/en.txt").write_text("\ufeff" + "\r\n".join(ENGLISH) + "\r\n\r\n", newline="")
    (tmp_path / "set/ref/de.txt").write_text("\n".join(GERMAN))
    return tmp_path / "set"


@pytest.mark.slow
def test_scoring_a_published_log_reproduces_its_scores(data, tmp_path):
    directory = data / "logs/omnisteval-acl6060-de"
    result = run_livesub(
        "eval", directory, "--to", "de", "--log", directory / "instances.log", "--json", "-o", tmp_path
    )
    (scores,) = json.loads(result.stdout)
    assert (round(scores["bleu"], 4), round(scores["longyaal_ms"], 2)) == (22.6566, 2934.08)


@pytest.mark.slow
def test_sweep_is_scored_plotted_resumed_and_accepted_by_omnisteval(dataset, tmp_path):
    command = ["eval", dataset, "--to", "de", "--mt-model", "google-t5/t5-small", "--json", "-o", tmp_path / "out"]
    first = run_livesub(*command, "--sweep", "policy=alignatt,hold:0,hold:9", "--cache-drafts")
    default, hold_0, hold_9 = json.loads(first.stdout)
    assert hold_0["longyaal_ms"] < default["longyaal_ms"] < hold_9["longyaal_ms"]
    assert default["chrf"] > 60
    assert (default["erasure"], default["stop_reasons"]["sentence end"]) == (0, 3)
    assert "bleu_above_hold" in default
    assert (tmp_path / "out/curves.png").read_bytes().startswith(b"\x89PNG")

    directory = Path(default["log"]).parent
    files = ["--speech_segmentation", "segments.yaml", "--ref_sentences_file", "reference.txt"]
    program = [Path(sys.executable).with_name("omnisteval"), "longform", "--lang", "de", "--word_level"]
    report = subprocess.run(
        [*program, *files, "--hypothesis_file", "instances.jsonl"], cwd=directory, capture_output=True, text=True
    )
    assert f"{default['bleu']:.4f}" in report.stdout + report.stderr

    saved_record, deleted_record = sorted((directory / "talks").iterdir())
    mtime_ns = saved_record.stat().st_mtime_ns
    deleted_record.unlink()
    (resumed,) = json.loads(run_livesub(*command).stdout)
    assert (resumed["bleu"], resumed["longyaal_ms"]) == (default["bleu"], default["longyaal_ms"])
    assert saved_record.stat().st_mtime_ns == mtime_ns


def test_invalid_dataset_is_rejected_with_its_cause(dataset):
    with pytest.raises(UsageError, match="from 1 to 2"):
        Dataset(dataset, "2-3")
    (dataset / "ref/de.txt").write_text("A title\n" + "\n".join(GERMAN))
    with pytest.raises(UsageError, match="4 lines for 3 segments"):
        Dataset(dataset).read_reference("de")
    (dataset / "audio-segments.yaml").write_text("- {wav: a.wav, offset: '1,5', duration: 2}")
    with pytest.raises(UsageError, match="entry 1, offset"):
        Dataset(dataset)


@pytest.mark.parametrize("policy", ["alignatt", "paper", "agreement", "hold:2"])
async def test_cached_drafts_produce_identical_commits_and_are_computed_once(dataset, tmp_path, policy):
    words = Dataset(dataset).read_timed_words(Dataset(dataset).recordings[0], "en")

    async def collect_commits(generator, policy):
        async with Livesub(create_scripted_container(None, generator)) as livesub:
            return [(commit.text, commit.audio_ms) async for commit in livesub.translate(words, policy=policy)]

    cached = CachedDraftGenerator(inner := ScriptedDraftGenerator(), tmp_path / "drafts.sqlite", "")
    await collect_commits(cached, "hold:3")
    assert await collect_commits(cached, policy) == await collect_commits(ScriptedDraftGenerator(), policy)
    inner.requests.clear()
    assert await collect_commits(cached, policy) == await collect_commits(ScriptedDraftGenerator(), policy)
    assert inner.requests == []


def test_every_word_or_character_has_a_delay_and_a_changed_word_counts_as_erased():
    commits = [Commit(text=text, audio_ms=n) for n, text in enumerate(["Das Haus", ", das", "s es", ""])]
    record = build_log_record("a", 9, commits, by_word=True, real_clock=False)
    assert (record["delays"], record["erased"]) == ([0, 0, 1, 2], 1)
    record = build_log_record("a", 9, [Commit(text="用 AI", audio_ms=5, wall_ms=7)], by_word=False, real_clock=True)
    assert (record["prediction"], record["delays"], record["elapsed"]) == ("用AI", [5] * 3, [7] * 3)


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=6), st.lists(st.sampled_from("abc"), max_size=6))
def test_word_error_is_the_edit_distance(reference, hypothesis):
    def count_edits(a, b):
        if not a or not b:
            return len(a) + len(b)
        return min(count_edits(a[1:], b) + 1, count_edits(a, b[1:]) + 1, count_edits(a[1:], b[1:]) + (a[0] != b[0]))

    expected = 100 * count_edits(reference, hypothesis) / len(reference)
    assert compute_word_error_rate((", ".join(reference).upper(), " ".join(hypothesis))) == pytest.approx(expected)


def test_bleu_gain_is_relative_to_the_interpolated_curve():
    def build_scores(match_count, lag_ms):
        return Scores({}, [[match_count] * 4 + [10] * 6] * 30, [lag_ms] * 30)

    assert estimate_bleu_gain(build_scores(5, 1500), [build_scores(2, 1000), build_scores(4, 2000)]) == pytest.approx(
        np.full(3, 20)
    )
    assert estimate_bleu_gain(build_scores(5, 2500), [build_scores(2, 1000), build_scores(4, 2000)]) is None
