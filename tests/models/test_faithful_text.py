"""What t5-small would alter or drop, from timed text with default settings."""

import pytest
import pytest_asyncio

from livesub import Livesub
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Term, Word

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def translate_text():
    async with Livesub(mt_model="google-t5/t5-small", to="de", device="cpu") as livesub:

        async def join_commits(text, **session):
            words = [
                Word(text=word, start_ms=350 * at, end_ms=350 * at + 350) for at, word in enumerate(split_words(text))
            ]
            return "".join([commit.text async for commit in livesub.translate(words, **session)])

        yield join_commits


@pytest.mark.parametrize(
    ("text", "expected_parts"),
    [
        ("A room costs £85 and breakfast costs ₩9,500.", ["£85", "₩9,500", "Frühstück"]),
        ("The club paid ¥2.5bn for the stadium.", ["¥2.5bn", "Stadion"]),
        ("We spoke to João Núñez in Łódź yesterday.", ["João Núñez", "Łódź", "gestern"]),
        ("She wrote 谢谢 and 🙂 on the door.", ["谢谢", "🙂", "Tür"]),
        ("Stop, stop, stop, stop, stop, the bridge is closed.", ["Brücke"]),
        ("the shop is closed. the bank is open.", ["geschlossen", "Bank"]),
        (">> NURSE: The doctor is here. [MUSIC] ♪ The night is long ♪", [">> NURSE: Der Arzt", "[Musik] ♪ Die", " ♪"]),
    ],
)
async def test_the_translation_keeps_what_was_said(translate_text, text, expected_parts):
    translation = await translate_text(text)
    assert [part for part in expected_parts if part not in translation] == [], translation
    assert "Euro" not in translation


@pytest.mark.parametrize("convert_case", [str.upper, str.lower])
async def test_letter_case_does_not_change_the_translation(translate_text, convert_case):
    text = "The trains to London will not run on Monday. Please take the bus."
    assert await translate_text(convert_case(text)) == await translate_text(text)


async def test_a_memorised_review_is_not_aired(translate_text):
    translation = await translate_text("Great location and friendly staff.")
    assert "hotel" not in translation.lower() and "Lage" in translation


async def test_a_name_that_the_glossary_keeps_leaves_the_rest_translated(translate_text):
    glossary = [Term(source="Globex", translations={"de": "Globex"})]
    translation = await translate_text("Globex opens a new factory in the north.", glossary=glossary)
    assert "Globex" in translation and "neue" in translation
