"""Term accuracy and word error with and without a glossary, from audio to commits, with real weights.

The names are taken from the reference transcript. Required translations come from a glossary file.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, create_parser
from livesub import Livesub
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.text.glossary import read_glossary
from livesub.v1.messages_pb2 import Term

# Up to three capitalised words, not at the start of a sentence or within a longer title.
_NAME = re.compile(r"(?<=[a-z,] )[A-Z]\w+(?: [A-Z]\w+)*")


def extract_names(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for line in lines for name in _NAME.findall(line) if name.count(" ") < 3))


def count_occurrences(phrases: Iterable[str], text: str, match_substrings: bool = False) -> Counter[str]:
    pattern = "(?i){}" if match_substrings else r"\b{}\b"
    return Counter({phrase: len(re.findall(pattern.format(re.escape(phrase)), text)) for phrase in phrases})


async def measure_glossaries(
    dataset: Dataset, required_terms: list[Term], unspoken_names: list[str], **settings: Any
) -> None:
    references = [" ".join(dataset.read_reference("en", [recording])) for recording in dataset.recordings]
    names = extract_names(dataset.read_reference("en"))
    unspoken_names = [name for name in unspoken_names if name.lower() not in " ".join(references).lower()]
    german = {term.source: term.translations["de"] for term in required_terms}
    terms = [*required_terms, *(Term(source=name) for name in names)]
    glossaries = {"none": [], "glossary": terms}
    if unspoken_names:
        glossaries[f"and {len(unspoken_names)} unspoken names"] = [
            *terms,
            *(Term(source=name) for name in unspoken_names),
        ]
    async with Livesub(**settings) as livesub:
        for title, glossary in glossaries.items():
            counts, transcripts, start = Counter[str](), [], time.process_time()
            for recording, reference in zip(dataset.recordings, references, strict=True):
                texts = dict.fromkeys(["en", "de"] if german else ["en"], "")
                audio_path = dataset.get_audio_path(recording)
                async for commit in livesub.translate(audio_path, list(texts), glossary=glossary):
                    texts[commit.lang] += commit.text
                transcripts.append(texts["en"])
                expected_names = count_occurrences(names, reference)
                expected_terms = Counter(
                    {german[term]: count for term, count in count_occurrences(german, reference, True).items()}
                )
                counts.update(
                    names=expected_names.total(),
                    correct_names=(expected_names & count_occurrences(names, texts["en"])).total(),
                    terms=expected_terms.total(),
                    correct_terms=(
                        expected_terms & count_occurrences(expected_terms, texts.get("de", ""), True)
                    ).total(),
                    false_names=count_occurrences(unspoken_names, texts["en"]).total(),
                )
            print(
                f"{title}: names spelt {counts['correct_names']}/{counts['names']}, "
                f"required translations {counts['correct_terms']}/{counts['terms']}, "
                f"unspoken names written {counts['false_names']}, "
                f"word error {compute_word_error_rate(*zip(references, transcripts, strict=True)):.1f}%, "
                f"{time.process_time() - start:.0f} CPU s",
                flush=True,
            )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--glossary", type=Path, default=ROOT / "benchmarks" / "glossary.csv")
    parser.add_argument("--unspoken", type=Path, help="English text whose names pad the glossary")
    for name in "--talks", "--asr-model", "--mt-model":
        parser.add_argument(name)
    arguments = vars(parser.parse_args())
    dataset, padding_path = Dataset(arguments.pop("data"), arguments.pop("talks")), arguments.pop("unspoken")
    required_terms = read_glossary(arguments.pop("glossary").read_text("utf-8-sig"), "en", ["de"])
    padding_names = extract_names(padding_path.read_text("utf-8").splitlines()) if padding_path else []
    asyncio.run(measure_glossaries(dataset, required_terms, padding_names, **arguments))
