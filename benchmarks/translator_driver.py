"""Times the translation of timed text. It uses only the documented API, so it also runs on an earlier release.

Usage: translator_driver.py MODEL LANGS WARM_UP_FILE FILE
"""

import asyncio
import sys
import time
from typing import Any

from livesub import Livesub


async def time_translation(livesub: Livesub, path: str, langs: str, **options: Any) -> float:
    start = time.perf_counter()
    async for _ in livesub.translate(path, langs, **options):
        pass
    return time.perf_counter() - start


async def main(model: str, langs: str, warm_up_path: str, path: str) -> None:
    async with Livesub(mt_model=model) as livesub:
        await time_translation(livesub, warm_up_path, langs)
        print(await time_translation(livesub, path, langs))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
