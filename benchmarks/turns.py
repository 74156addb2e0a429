"""Spliced turns of different speakers, some in other languages: how many give text, a gap, or nothing."""

import argparse
import asyncio
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from livesub import Livesub
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.word_error import normalize_words
from livesub.models.vad import FRAME_MS, VoiceActivityDetector
from livesub.v1.messages_pb2 import Commit
from tests.support.audio_files import decode_audio_file, encode_wav

MIN_TURN_MS, MAX_TURN_MS, MAX_PAUSE_MS = 1500, 4000, 300
OTHER_LANGUAGE_SHARE = 0.12


class Turn(NamedTuple):
    lang: str
    samples: np.ndarray
    reference: str  # Of the segment that the turn is the start of.


def crop_turn(samples: np.ndarray, rng: random.Random) -> np.ndarray:
    """Return the first seconds of speech, up to a quiet frame."""
    activity = VoiceActivityDetector()(samples.astype(np.float32) / 32768)
    frames = np.flatnonzero(activity)
    speech = samples[max(0, frames[0] - 2) * FRAME_MS * 16 : (frames[-1] + 1) * FRAME_MS * 16]
    end = rng.randint(MIN_TURN_MS, MAX_TURN_MS) * 16
    if len(speech) < end + 9600:
        return speech
    return speech[: end + 480 * int(np.abs(speech[end : end + 9600].reshape(-1, 480)).mean(1).argmin())]


def load_segments(directory: Path) -> list[Turn]:
    dataset, turns = Dataset(directory), []
    for recording in dataset.recordings:
        samples = decode_audio_file(dataset.get_audio_path(recording))
        for index, text in zip(recording.segment_indices, dataset.read_reference("en", [recording]), strict=True):
            start = round(dataset.segments[index].offset * 16_000)
            turns.append(Turn("en", samples[start : start + round(dataset.segments[index].duration * 16_000)], text))
    return [turn for turn in turns if len(turn.samples) > MIN_TURN_MS * 16]


def choose_turns(arguments: argparse.Namespace, rng: random.Random) -> list[Turn]:
    english = [turn for directory in arguments.data for turn in load_segments(directory)]
    others = [
        Turn(path.stem, decode_audio_file(path), path.with_suffix(".txt").read_text("utf-8"))
        for path in sorted(arguments.other.glob("*.opus"))
    ]
    other_count = round(arguments.turns * OTHER_LANGUAGE_SHARE)
    turns = rng.sample(english * 2, arguments.turns - other_count) + (others * other_count)[:other_count]
    return [turn._replace(samples=crop_turn(turn.samples, rng)) for turn in rng.sample(turns, len(turns))]


def classify_turn(turn: Turn, start_ms: int, end_ms: int, commits: list[Commit]) -> tuple[str, str]:
    """A turn gives text if at least two words in its time span, and half of them, are in its reference."""
    words = [word for commit in commits for word in commit.words if start_ms < word.end_ms - 100 <= end_ms]
    normalized = normalize_words(text := "".join(word.text for word in words))
    if sum(word in normalize_words(turn.reference) for word in normalized) >= max(2, len(normalized) / 2):
        return "text", text
    if len(normalized) > 2:
        return "wrong text", text
    has_gap = any(min(end_ms, commit.end_ms) - max(start_ms, commit.start_ms) > 500 for commit in commits if commit.gap)
    return "gap" if has_gap else "nothing", text


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="English, in the IWSLT long-form layout")
    parser.add_argument("--other", type=Path, required=True, help="a directory of LANG.opus and LANG.txt")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--from", dest="source", default="en")
    arguments = parser.parse_args()
    turns = choose_turns(arguments, rng := random.Random(arguments.seed))
    parts = [np.pad(turn.samples, (0, 16 * rng.randint(0, MAX_PAUSE_MS))) for turn in turns]
    async with Livesub(source=arguments.source) as livesub:
        commits = [commit async for commit in livesub.translate(encode_wav(np.concatenate(parts).tobytes()), "source")]
    counts, start_ms = Counter[str](), 0
    for turn, part in zip(turns, parts, strict=True):
        is_allowed = arguments.source == "auto" or turn.lang in arguments.source.split(",")
        outcome, text = classify_turn(turn, start_ms, start_ms + len(part) // 16, commits)
        counts[f"{'allowed' if is_allowed else 'not allowed'}: {outcome}"] += 1
        if outcome != ("text" if is_allowed else "gap"):
            print(f"{start_ms} ms + {len(part) // 16}, {outcome}: {text!r} for {turn.reference[:60]!r}")
        start_ms += len(part) // 16
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    asyncio.run(main())
