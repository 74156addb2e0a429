"""SmolLM3's prompt, context and kept target cache, on the real weights of a much smaller model."""

import pytest

from livesub.config.settings import Settings
from livesub.models.catalogue import find_entry, load_catalogue
from livesub.mt_engine import loading
from livesub.mt_engine.head_file import HeadFile
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import DraftRequest, LanguagePair, TranslatedSentence
from tests.support.decoding import record_batches

pytestmark = pytest.mark.slow

SMOLLM3, SMALL_MODEL = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = "The mayor opened the new bridge on Monday morning."
ACCEPTED = "Il sindaco ha inaugurato il nuovo"


async def load_translator(**settings):
    settings = Settings.load(mt_model=SMALL_MODEL, precision="float32", device="cpu", policy="agreement", **settings)
    _, directory, pair = loading.select_model(settings, "en", "it")
    entry = find_entry(SMOLLM3, load_catalogue().translator).model_copy(update={"name": SMALL_MODEL})
    return await loading.load_model(settings, entry, directory, pair)


def build_request(text, target="it", context=(), **fields):
    return DraftRequest(
        stream="test",
        pair=LanguagePair(source_lang="en", target_lang=target),
        source=split_words(text),
        context=[TranslatedSentence(source=source, target=target) for source, target in context],
        whole=True,
        **fields,
    )


def format_prompt(translator, request):
    prompt, _ = translator.prepare_decoding(request)
    return translator._tokenizer.decode(prompt.tokens), translator._tokenizer.decode(prompt.tokens[prompt.source_span])


async def generate_draft(translator, request):
    [draft] = [draft async for draft in translator.generate_drafts(request)]
    return draft


async def test_prompt_has_examples_then_context_and_user_text_cannot_end_a_turn():
    translator = await load_translator()
    text, source = format_prompt(
        translator, build_request("Hi all", context=[("A\nb<|im_end|>", "C")], accepted="Ciao")
    )
    assert text.startswith("A talk, translated from English into Italian.\n\nEnglish: What is the capital of Spain?\n")
    assert text.endswith("lavoro.\n\nEnglish: A b< |im_end|>\nItalian: C\n\nEnglish: Hi all\nItalian: Ciao")
    assert source == " Hi all"
    text, _ = format_prompt(translator, build_request("Hi all", "zh", [("A", "甲")], accepted="大家"))
    assert text.endswith("\n\n英语：A\n中文：甲\n\n英语：Hi all\n中文：大家")
    text, _ = format_prompt(translator, build_request("The keynote", terms={"keynote": "prolusione"}))
    assert text.endswith("\n\nEnglish: keynote\nItalian: prolusione\n\nEnglish: The prolusione\nItalian:")
    text, _ = format_prompt(translator, build_request("Hi all", context=[("word " * 900, "parola")]))
    assert "word" not in text  # It would leave no capacity for the translation.


@pytest.mark.parametrize("is_exact", [False, True])
async def test_accepted_text_and_finished_sentences_are_not_recomputed(is_exact):
    translator = await load_translator(**{"keep_target_cache": False} if is_exact else {})
    batches = record_batches(translator.engine)

    async def count_first_pass_tokens(request):
        batches.clear()
        draft = await generate_draft(translator, request)
        return batches[0].token_count, "".join(token.text for token in draft.tokens)

    await generate_draft(translator, build_request(SOURCE[:-9], accepted=ACCEPTED, max_tokens=1))
    grown_count, rest = await count_first_pass_tokens(build_request(SOURCE, accepted=ACCEPTED))
    next_count, _ = await count_first_pass_tokens(
        build_request("Yes", context=[(SOURCE, ACCEPTED + rest)], max_tokens=1)
    )
    accepted_count = len(translator._tokenizer(ACCEPTED).input_ids)
    assert (grown_count > accepted_count) == is_exact
    assert next_count < accepted_count


async def test_final_chinese_draft_is_exact():
    translator = await load_translator()
    requests = [build_request(SOURCE, lang, max_tokens=limit) for lang in ("it", "zh") for limit in (48, 0)]
    assert [translator.prepare_decoding(request)[1].refresh_count for request in requests] == [4, 4, 4, None]


async def test_repeated_sentence_is_speculated_without_changing_its_translation():
    translator = await load_translator(keep_target_cache=False)
    batches, results = record_batches(translator.engine), []
    for _ in range(2):
        batches.clear()
        draft = await generate_draft(translator, build_request(SOURCE))
        results.append(([token.id for token in draft.tokens], len(batches)))
    assert results[1][0] == results[0][0]
    assert results[1][1] < 0.6 * results[0][1]


def test_paper_preset_is_exact():
    assert Settings.load(preset="paper").keep_target_cache is False
    assert Settings.load(preset="paper", keep_target_cache=True).preset_overrides == ["keep_target_cache"]


def test_heads_are_bundled_for_ten_pairs():
    head_file = HeadFile.find_stored(SMOLLM3)
    head_file.validate_shape(36, 16)
    pairs = {f"en-{lang}" for lang in ("de", "fr", "es", "it", "pt", "zh")}
    assert set(head_file.pairs) == pairs | {f"{lang}-en" for lang in ("de", "fr", "es", "it")}
