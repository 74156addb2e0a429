"""Deterministic fake models for service tests."""

import asyncio
import re
from collections import Counter, defaultdict

import numpy as np

from livesub.app.service_container import ServiceContainer
from livesub.asr.recogniser import Hypothesis, build_words
from livesub.config.settings import Settings
from livesub.messages.attention_slices import pack_attention
from livesub.models.vad import VoiceActivity
from livesub.v1.messages_pb2 import Draft, DraftToken

WORD_MS = 320
VOCABULARY = []
WORD_LANGUAGES = {}  # By amplitude. None: whichever the session expects.


def synthesize_speech(text):
    """Return PCM in which a constant amplitude encodes each word. "<900>" is a pause of 900 ms, "<it>" a language."""
    segments, lang = [], None
    for word in text.split():
        if word[0] == "<" and word[1:-1].isdigit():
            segments.append(np.zeros(16 * int(word[1:-1])))
        elif re.fullmatch("<[a-z]{2}>", word):
            lang = word[1:-1]
        else:
            VOCABULARY.append(word)
            WORD_LANGUAGES[len(VOCABULARY)] = lang
            segments += [np.full(16 * (WORD_MS - 64), len(VOCABULARY)), np.zeros(16 * 64)]
    return np.concatenate(segments).astype("<i2").tobytes()


def estimate_languages(samples):
    langs = Counter(WORD_LANGUAGES[level] for level in np.rint(samples[::512] * 32768).astype(int).tolist() if level)
    return {lang: count / langs.total() for lang, count in langs.items() if lang}


class ScriptedVoiceDetector:
    def __init__(self):
        self._buffer = np.zeros(0)

    def __call__(self, samples):
        audio = np.concatenate([self._buffer, samples])
        frames, self._buffer = np.split(audio, [len(audio) // 512 * 512])
        return [VoiceActivity.CONFIDENT if frame.any() else VoiceActivity.NONE for frame in frames.reshape(-1, 512)]


class ScriptedRecogniser:
    """Decodes the output of `synthesize_speech`. Like a real recogniser, it ends its text with a full stop."""

    name = "scripted-recogniser"
    needs_aligner = False
    window_ms = None

    def __init__(self):
        self.utterance_durations_ms = []

    def supports_language(self, lang):
        return lang != "fi"

    async def detect_language(self, samples):
        return estimate_languages(samples)

    async def transcribe_utterance(self, utterance):
        self.utterance_durations_ms.append(len(utterance.samples) // 16)
        frames = np.rint(utterance.samples[::512] * 32768).astype(int)
        levels = [level for level in dict.fromkeys(frames.tolist()) if level]
        text = " ".join(VOCABULARY[level - 1] for level in levels)
        words = build_words("", text if text[-1:] in ".?!," else text + ".", len(utterance.samples))
        rows = [*(frames == level for level in levels), np.zeros(len(frames))][: len(words) + 1]
        langs = estimate_languages(utterance.samples[utterance.language_start :])
        probability = 1 - sum(share for lang, share in langs.items() if lang != utterance.lang)
        attention = pack_attention(np.float32(rows)[:, None] - 0.01)
        return Hypothesis(words, attention, list(range(len(rows))), language_probability=probability)


class ScriptedDraftGenerator:
    """Translates word by word to upper case. Each token attends to its own source word."""

    name = "scripted-translator"
    heads = True

    def __init__(self):
        self.requests = []
        self.tokens_sent = 0

    def translate_words(self, request):
        return [(" " + word.strip().upper(), index) for index, word in enumerate(request.source)]

    async def generate_drafts(self, request):
        self.requests.append(request)
        remaining = self.translate_words(request)[len(request.accepted.split()) :]
        attention = np.eye(len(request.source), dtype=np.float32)[[index for _, index in remaining] + [-1]]
        for count in range(len(remaining) + 1 if request.whole else 1, len(remaining) + 2):
            await asyncio.sleep(0)
            self.tokens_sent += 1
            yield Draft(
                tokens=[DraftToken(text=text) for text, _ in remaining[:count]],
                attention=pack_attention(attention[:count, None]),
                column_words=range(len(request.source)),
                column_is_punctuation=[False] * len(request.source),
                end=Draft.STOP_TOKEN if count > len(remaining) else Draft.GROWING,
            )


class StubModelLoader:
    """Replaces `ModelLoader`. `model` is one model, or a dict of models by language."""

    def __init__(self, model):
        self.loaded_models = list(model.values()) if isinstance(model, dict) else [model]
        self._model = model

    async def get_model(self, *key):
        return self._model[key[-1]] if isinstance(self._model, dict) else self._model

    def is_current(self, model):
        return True

    async def close(self):
        pass


def create_scripted_container(recogniser=None, draft_generator=None, **settings):
    container = ServiceContainer(Settings.load(**{"to": "de", "port": 0, "grpc_port": 0, **settings}))
    container.recognisers = StubModelLoader(recogniser or ScriptedRecogniser())
    container.draft_generators = StubModelLoader(draft_generator or ScriptedDraftGenerator())
    container.detector_factory = ScriptedVoiceDetector
    return container


def join_text_by_language(commits):
    text_by_language = defaultdict(str)
    for commit in commits:
        text_by_language[commit.lang] += commit.text
    return dict(text_by_language)
