"""Compares the candidates for a pair's default translator on whole sentences of talks, news and conversation.

`--data` is the full MCIF data set. `--parallel` contains `ntrex/<lang>.txt` and `tatoeba/en-<lang>.tsv`.
"""

import asyncio
from argparse import Namespace
from collections.abc import Iterable, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu, corpus_chrf

from benchmarks.common import create_parser
from livesub.config.settings import Settings
from livesub.mt_engine import loading
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import DraftRequest, LanguagePair, TranslatedSentence

MODELS = "google-t5/t5-small", "HuggingFaceTB/SmolLM3-3B"
PASSAGE_LENGTH = 4  # Consecutive sentences, each of which has the earlier ones as its context.

type Passage = list[tuple[str, str]]  # Sources and references.


def read_passages(arguments: Namespace, lang: str) -> dict[str, list[Passage]]:
    """Return passages that are evenly spaced over each data set. Tatoeba's sentences are unrelated."""

    def read_lines(path: Path) -> list[str]:
        return path.read_text("utf-8").splitlines()

    def sample_passages(pairs: Passage, length: int) -> list[Passage]:
        starts = range(0, len(pairs), len(pairs) * length // arguments.sentences)
        return [pairs[start : start + length] for start in starts][: arguments.sentences // length]

    domains = {}
    for name, directory in [("talks", arguments.data / "ref"), ("news", arguments.parallel / "ntrex")]:
        if (path := directory / f"{lang}.txt").is_file():
            pairs = list(zip(read_lines(directory / "en.txt"), read_lines(path), strict=True))
            domains[name] = sample_passages(pairs, PASSAGE_LENGTH)
    rows = [line.split("\t") for line in read_lines(arguments.parallel / f"tatoeba/en-{lang}.tsv")]
    return domains | {"conversation": sample_passages([(row[0], row[1]) for row in rows], 1)}


async def translate_passages(translator: Any, pair: LanguagePair, passages: Iterable[Sequence[str]]) -> list[str]:
    async def translate_passage(index: int, sources: Sequence[str]) -> list[str]:
        request = DraftRequest(
            stream=f"{pair.source_lang}-{pair.target_lang} {index}", pair=pair, whole=True, live=True
        )
        for source in sources:
            request.source[:] = split_words(source)
            [draft] = [draft async for draft in translator.generate_drafts(request)]
            target = "".join(token.text for token in draft.tokens).strip()
            request.context.append(TranslatedSentence(source=source, target=target))
        return [sentence.target for sentence in request.context]

    await translate_passage(-1, ["OK."])  # The other streams copy its prompt prefix.
    return list(chain(*await asyncio.gather(*starmap(translate_passage, enumerate(passages)))))


async def main(arguments: Namespace) -> None:
    for model in MODELS:
        settings = Settings.load(mt_model=model, cache_slots=4 * arguments.sentences)
        translator = await loading.load_model(settings, *loading.select_model(settings, "en", "de"))
        for lang in arguments.to.split(","):
            pair = LanguagePair(source_lang="en", target_lang=lang)
            for domain, passages in read_passages(arguments, lang).items():
                sources = [[source for source, _ in passage] for passage in passages]
                texts = await translate_passages(translator, pair, sources)
                references = [[reference for passage in passages for _, reference in passage]]
                bleu, chrf = corpus_bleu(texts, references).score, corpus_chrf(texts, references).score
                print(f"{model} {lang} {domain}: BLEU {bleu:.1f}, chrF {chrf:.1f}, {len(texts)} sentences", flush=True)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--parallel", type=Path, required=True)
    parser.add_argument("--to", default="de,fr")
    parser.add_argument("--sentences", type=int, default=40)
    asyncio.run(main(parser.parse_args()))
