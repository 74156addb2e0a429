import json
from xml.etree import ElementTree

import numpy as np
import pytest
from transformers import AutoTokenizer

from livesub import translate
from livesub.errors import LivesubError
from livesub.mt_engine.calibration.sentence_pairs import SentencePair, load_builtin_pairs
from livesub.mt_engine.calibration.word_alignment import add_links
from livesub.mt_engine.head_file import HeadFile
from livesub.v1.messages_pb2 import Word
from tests.support import tiny_models
from tests.support.processes import run_livesub

pytestmark = pytest.mark.slow

SMOLLM, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
WORDS = [Word(text=text, start_ms=n * 500, end_ms=n * 500 + 400) for n, text in enumerate(["The", "house."])]


def test_word_aligner_recovers_most_builtin_links():
    expected_pairs = load_builtin_pairs("en", "it")[:8]
    actual_pairs = [SentencePair(pair.source, pair.target) for pair in expected_pairs]
    add_links(actual_pairs)
    hits = [
        any(a[0] <= source[0] < a[1] and b[0] <= target[0] < b[1] for a, b in actual.links)
        for expected, actual in zip(expected_pairs, actual_pairs, strict=True)
        for source, target in expected.links
    ]
    assert np.mean(hits) > 0.8


def test_calibrate_command_finds_the_bundled_heads_and_keeps_other_pairs(tmp_path):
    path, other_head_set = tmp_path / "heads.json", {"query": "own", "heads": [[1, 1]]}
    path.write_text(json.dumps({"format": 1, "model": T5, "pairs": {"en-ro": other_head_set}}))
    result = run_livesub("calibrate", T5, "--to", "de", "-o", path)
    assert result.returncode == 0, result.stderr
    pairs = HeadFile.read_file(path).pairs
    assert list(pairs) == ["en-ro", "en-de"]
    assert len(set(pairs["en-de"].heads) & set(HeadFile.find_stored(T5).pairs["en-de"].heads)) >= 6
    assert len(ElementTree.parse(tmp_path / "heads.en-de.svg").findall("{*}rect/{*}title")) == 48


async def test_model_without_heads_is_calibrated_only_on_first_use(tmp_path, caplog):
    caplog.set_level("INFO", "livesub")
    for _ in range(2):
        assert [commit async for commit in translate(WORDS, "de", mt_model=SMOLLM, heads_dir=tmp_path)]
    assert caplog.text.count("was calibrated") == 1
    assert min(HeadFile.find_stored(SMOLLM, tmp_path).pairs["en-de"].scores) >= 0.3


async def test_model_without_usable_heads_is_rejected(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tiny_models.build_causal_model("qwen3", "eager", vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(LivesubError, match="no head that follows the source"):
        await anext(translate(WORDS, "de", mt_model=str(tmp_path)))
