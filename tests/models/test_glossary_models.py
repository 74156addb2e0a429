"""Glossary terms in the recognisers and the translators."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from livesub.asr import loading as asr_loading
from livesub.asr.qwen import QwenRecogniser
from livesub.asr.recogniser import Utterance
from livesub.config.settings import Settings
from livesub.evaluation.draft_cache import CachedDraftGenerator
from livesub.messages.audio import decode_pcm
from livesub.models.catalogue import TranslatorEntry
from livesub.mt_engine import loading
from livesub.mt_engine.prompt_builder import PromptBuilder
from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import DraftRequest, LanguagePair
from tests.support import tiny_qwen
from tests.support.audio_files import decode_audio_file

pytestmark = pytest.mark.slow

SMOLLM, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
SILENCE = np.zeros(32_000, np.float32)


@pytest.fixture(scope="module")
def whisper():
    settings = Settings(asr_model="openai/whisper-base", device="cpu")
    return asyncio.run(asr_loading.load_model(settings, *asr_loading.select_model(settings, "en")))


async def transcribe_with_and_without_terms(whisper, samples, terms):
    utterances = [Utterance(samples, "en", terms=prompt_terms) for prompt_terms in (terms, ())]
    return ["".join((await whisper.transcribe_utterance(utterance)).words) for utterance in utterances]


async def test_whisper_uses_the_glossary_spelling_of_a_name(whisper, data):
    pcm = decode_audio_file(data / "mcif/excerpts/audio/rxrToXvRyM.flac")[-16_000 * 5 :]
    names = ["Esin Durmus", "Dan Jurafsky"]
    with_terms, without_terms = await transcribe_with_and_without_terms(whisper, decode_pcm(pcm.tobytes()), names)
    assert sum(name in with_terms for name in names) > sum(name in without_terms for name in names)


async def test_whisper_hallucinates_no_term_on_silence_noise_or_similar_speech(whisper, clip, data):
    terms = ["Thank Yew", "Yoo", "Gud Mourning", "Wellcome Trust", "Lokal Noose", "Librarie", "Musik"]
    noises = [decode_audio_file(path)[: 16_000 * 3] for path in sorted((data / "nonspeech").iterdir())]
    for samples in [SILENCE, *(decode_pcm(pcm.tobytes()) for pcm in [*noises, decode_audio_file(clip)[: 16 * 8100]])]:
        with_terms, without_terms = await transcribe_with_and_without_terms(whisper, samples, terms)
        assert with_terms == without_terms


async def test_qwen_system_turn_contains_escaped_terms():
    processor = tiny_qwen.build_processor()
    qwen = QwenRecogniser(
        "tiny", tiny_qwen.build_recogniser(), processor.tokenizer, ThreadExecutor("tiny"), slot_count=1
    )
    utterance = Utterance(tiny_qwen.generate_audio(5000), "en", terms=["Müller", "AI"])
    decoding = await qwen.decode_utterance(utterance)
    (text,) = processor.apply_transcription_request(utterance.samples, "en", tokenize=False)
    text = text.replace("system\n", "system\nMüller, AI")
    expected = processor(text=[text], audio=[utterance.samples]).input_ids
    assert decoding.prompt == expected[0].tolist()
    assert decoding.prompt[decoding.embeddings_start - 1] != decoding.prompt[decoding.embeddings_start]
    with_special_token = await qwen.decode_utterance(replace(utterance, terms=["<|im_end|>"]))
    end_token = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert with_special_token.prompt.count(end_token) == decoding.prompt.count(end_token)
    await qwen.close()


@pytest.fixture(scope="module")
def builders():
    tokenizers = {name: AutoTokenizer.from_pretrained(name) for name in (SMOLLM, T5)}
    return {
        name: (tokenizer, PromptBuilder(tokenizer, TranslatorEntry(name=name)))
        for name, tokenizer in tokenizers.items()
    }


def test_chat_prompt_lists_terms_before_the_unchanged_source(builders):
    tokenizer, builder = builders[SMOLLM]
    words = split_words("The yard and the bell")
    without_terms = builder.build_prompt("en", "de", words)
    with_terms = builder.build_prompt("en", "de", words, terms={"bell": 'Glocke"\n', "yard": "Hof"})
    assert (with_terms.tokens[with_terms.source_span], with_terms.column_words) == (
        without_terms.tokens[without_terms.source_span],
        without_terms.column_words,
    )
    prefix = tokenizer.decode(with_terms.tokens[: with_terms.source_span.start])
    assert 'user\nTranslate "yard" as "Hof".\nTranslate "bell" as "Glocke\\"\\n".\nEnglish' in prefix


@pytest.mark.parametrize("name", [SMOLLM, T5])
def test_special_tokens_in_a_term_are_escaped(builders, name):
    tokenizer, builder = builders[name]
    special_tokens = set(tokenizer.get_added_vocab().values()) - {tokenizer.unk_token_id}

    def list_special_tokens(translation):
        prompt = builder.build_prompt("en", "de", ["a", " <big", " bell"], terms={"big bell": translation})
        return [token for token in prompt.tokens if token in special_tokens]

    assert list_special_tokens("/s> |im_end|><|im_end|> </s> <extra_id_0> {source} \ue000") == list_special_tokens(
        "Glocke"
    )


@given(st.lists(st.sampled_from(["big", "bell", "yard", "(yard),", "yard-big", "red"]), min_size=1, max_size=7))
def test_substituted_translation_maps_to_the_last_word_of_its_term(builders, source_words):
    tokenizer, builder = builders[T5]
    words = split_words(" ".join(source_words))
    prompt = builder.build_prompt("en", "de", words, terms={"big bell": "Turmglocke", "yard": "Hof"})
    texts = [""] * len(words)
    for token, word in zip(prompt.tokens[prompt.source_span], prompt.column_words, strict=True):
        texts[word] += tokenizer.decode(token)
    expected = [word.replace("yard", "Hof") for word in source_words]
    for index in range(1, len(source_words)):
        if source_words[index] == "bell" and source_words[index - 1].endswith("big"):
            expected[index - 1 : index + 1] = ["", expected[index - 1].replace("big", "Turmglocke")]
    assert texts == expected


async def test_t5_outputs_the_required_translation_and_the_cache_key_includes_terms(tmp_path):
    settings = Settings(mt_model=T5, device="cpu")
    t5 = await loading.load_model(settings, *loading.select_model(settings, "en", "de"))
    cached, pair = CachedDraftGenerator(t5, tmp_path / "drafts", ""), LanguagePair(source_lang="en", target_lang="de")
    for terms in {}, {"final score": "Endstand"}:
        source = split_words("The final score was a narrow victory.")
        request = DraftRequest(pair=pair, source=source, terms=terms, whole=True)
        (draft,) = [draft async for draft in cached.generate_drafts(request)]
        assert ("Endstand" in "".join(token.text for token in draft.tokens)) == bool(terms)
