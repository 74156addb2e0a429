"""Quality against lag, on the MCIF talks that no rule was tuned on, as timed text.

`--data` is the full MCIF data set; no audio is needed. t5-small translates whole talks into German, and SmolLM3-3B
the first sentences of each into other languages.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from benchmarks.common import ROOT, create_parser
from livesub.evaluation.dataset import Dataset

REPORT_TALKS = "1,2,10,12-19"
OUTPUT_DIRECTORY = ROOT / "build" / "policies"
DECODER_RUNS = {
    "default": [],
    "exact-int8": [],  # Exact runs do not keep the target cache.
    "exact-float32": ["--precision", "float32"],
    "hold": ["--sweep", "policy=alignatt,hold:2,hold:3,hold:4,hold:6"],
    "paper": ["--policy", "paper", "--sweep", "chunk-ms=850,2550"],  # Only longer chunks raise its lag.
}


def run_evaluation(lang: str, *arguments: object, **variables: str) -> None:
    command = ["livesub", "eval", *arguments, "--to", lang, "--json", "-o", OUTPUT_DIRECTORY / lang]
    output = subprocess.check_output([sys.executable, "-m", *map(str, command)], env=os.environ | variables)
    for result in json.loads(output):
        print(json.dumps(result), flush=True)


def write_openings(dataset: Dataset, lang: str, sentence_count: int) -> Path:
    """Write a data set of each talk's first `sentence_count` sentences, and return its directory."""
    directory = OUTPUT_DIRECTORY / f"openings-{len(dataset.recordings)}-{sentence_count}"
    (directory / "ref").mkdir(parents=True, exist_ok=True)
    indices = [index for recording in dataset.recordings for index in recording.segment_indices[:sentence_count]]
    segments = [dataset.segments[index].model_dump() for index in indices]
    (directory / "audio-segments.yaml").write_text(yaml.safe_dump(segments))
    for code in ("en", lang):
        talks = (dataset.read_reference(code, [recording]) for recording in dataset.recordings)
        lines = [line for talk in talks for line in talk[:sentence_count]]
        (directory / f"ref/{code}.txt").write_text("\n".join(lines), "utf-8")
    return directory


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--to", nargs="+", default=["de", "it", "zh"])
    parser.add_argument("--talks", default=REPORT_TALKS)
    parser.add_argument("--sentences", type=int, default=14, help="per talk, for SmolLM3")
    parser.add_argument("--runs", nargs="+", choices=DECODER_RUNS, default=list(DECODER_RUNS), help="for SmolLM3")
    arguments = parser.parse_args()
    for lang in arguments.to:
        if lang == "de":
            options = arguments.data, "--talks", arguments.talks, "--mt-model", "google-t5/t5-small", "--cache-drafts"
            for sweep in ("policy=alignatt,hold:3,hold:4,agreement", "latency=high,sentence"):
                run_evaluation(lang, *options, "--sweep", sweep)
            continue
        openings = write_openings(Dataset(arguments.data, arguments.talks), lang, arguments.sentences)
        for name in arguments.runs:
            options = openings, "--mt-model", "HuggingFaceTB/SmolLM3-3B", *DECODER_RUNS[name]
            run_evaluation(lang, *options, LIVESUB_KEEP_TARGET_CACHE=str(not name.startswith("exact")))
