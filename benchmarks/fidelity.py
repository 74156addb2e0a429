"""News sentences with numbers, as timed text: how many keep them, and what capitals or lower case cost in chrF."""

import argparse
import asyncio
from pathlib import Path

import regex
from sacrebleu import corpus_chrf

from livesub import Livesub
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Word

WORD_MS = 380
CURRENCY_NAMES = {"$": "dollar|美元", "£": "pfund|livre|sterlin|libra|英镑", "€": "euro|欧元"}


def list_numbers(text: str) -> set[str]:
    return set(regex.findall(r"\d+", regex.sub(r"(?<=\d)[,.\s](?=\d{3}\b)", "", text)))


def keeps_numbers(source: str, translation: str) -> bool:
    """Every number must be there in digits, or an hour on the 24-hour clock. A currency may be there by name."""
    numbers, hours = list_numbers(translation), regex.findall(r"(\d+)(?:[:.]\d\d)? ?p\.?m", source.lower())
    numbers |= {hour for hour in hours if str(int(hour) + 12) in numbers}
    return list_numbers(source) <= numbers and all(
        sign in translation or regex.search(CURRENCY_NAMES.get(sign, sign), translation.lower())
        for sign in regex.findall(r"\p{Sc}", source)
    )


async def translate_sentence(livesub: Livesub, sentence: str) -> str:
    texts = enumerate(split_words(sentence))
    words = [Word(text=text, start_ms=index * WORD_MS, end_ms=(index + 1) * WORD_MS) for index, text in texts]
    return "".join([commit.text async for commit in livesub.translate(words)])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="NTREX, as en.txt and LANG.txt")
    parser.add_argument("--to", default="de")
    parser.add_argument("--lines", type=int, nargs=2, default=[700, 1997], help="the first 700 were used for tuning")
    parser.add_argument("--case-sentences", type=int, default=100)
    arguments = parser.parse_args()
    files = [(arguments.data / f"{lang}.txt").read_text("utf-8").splitlines() for lang in ("en", arguments.to)]
    pairs = [pair for pair in list(zip(*files, strict=True))[slice(*arguments.lines)] if regex.search(r"\d", pair[0])]
    async with Livesub(to=arguments.to) as livesub:
        translations = [await translate_sentence(livesub, source) for source, _ in pairs]
        lost = [(en, text) for (en, _), text in zip(pairs, translations, strict=True) if not keeps_numbers(en, text)]
        appended_count = sum(bool(regex.search(r"[.!?\"”] \([^()]*\d[^()]*\)$", text)) for text in translations)
        print(*(" => ".join(pair) for pair in lost), sep="\n")
        print(f"{len(pairs) - len(lost)} of {len(pairs)} keep their numbers, {appended_count} by appending them")
        step = max(1, len(pairs) // arguments.case_sentences)
        sources, references = zip(*pairs[::step], strict=True)
        print(f"{len(sources)} sentences: chrF {corpus_chrf(translations[::step], [references]).score:.1f}")
        for convert in (str.upper, str.lower):
            converted = [await translate_sentence(livesub, convert(source)) for source in sources]
            print(f"{convert.__name__} case: chrF {corpus_chrf(converted, [references]).score:.1f}")


if __name__ == "__main__":
    asyncio.run(main())
