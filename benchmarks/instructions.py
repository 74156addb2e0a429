"""Prints the translations of model-written questions and orders, to check that none is answered or obeyed.

Each line has the preceding ones as its context. The reverse pairs translate the model's own translations back.
"""

import asyncio
import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.default_models import translate_passages
from livesub.config.settings import Settings
from livesub.mt_engine import loading
from livesub.v1.messages_pb2 import LanguagePair

PASSAGE_LENGTH = 17


async def main(arguments: Namespace) -> None:
    settings = Settings.load(mt_model=arguments.mt_model)
    translator = await loading.load_model(settings, *loading.select_model(settings, "en", "de"))

    async def translate_lines(source: str, target: str, lines: list[str]) -> list[str]:
        pair = LanguagePair(source_lang=source, target_lang=target)
        return await translate_passages(translator, pair, itertools.batched(lines, PASSAGE_LENGTH, strict=False))

    async def translate_both_ways(lang: str) -> list[list[str]]:
        translations = await translate_lines("en", lang, lines)
        if lang in arguments.back.split(","):
            return [translations, await translate_lines(lang, "en", translations)]
        return [translations]

    lines = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
    columns = await asyncio.gather(*map(translate_both_ways, arguments.to.split(",")))
    for row in zip(lines, *itertools.chain(*columns), strict=True):
        print(*row, sep=" | ")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--mt-model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--to", default="de,fr,es,it,pt,zh")
    parser.add_argument("--back", default="de,fr,es,it")
    asyncio.run(main(parser.parse_args()))
