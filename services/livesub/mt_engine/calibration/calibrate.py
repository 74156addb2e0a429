"""Calibration: selects the attention heads of a translator that align the target with the source."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from livesub.errors import LivesubError, UsageError
from livesub.models.decoding.decoding_state import Head
from livesub.models.model_loader import run_in_background
from livesub.mt_engine.calibration.attention_capture import add_translations, capture_samples
from livesub.mt_engine.calibration.scoring import MIN_SCORE, AttentionSample, Ranking, rank_heads
from livesub.mt_engine.calibration.sentence_pairs import SentencePair, load_builtin_pairs
from livesub.mt_engine.calibration.word_alignment import add_links
from livesub.mt_engine.head_file import HeadSet
from livesub.mt_engine.translator import Translator
from livesub.text.languages import get_language_name
from livesub.v1.messages_pb2 import LanguagePair

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    heads: Sequence[Head]  # All heads of the model.
    samples: list[AttentionSample]
    origin: str

    @classmethod
    async def collect_samples(
        cls,
        translator: Translator,
        heads: Sequence[Head],
        pair: LanguagePair,
        sentences: list[SentencePair] | None = None,
    ) -> Self:
        origin = "the user's text" if sentences else "livesub's model-written and model-labelled sentences"
        if not (sentences := sentences or load_builtin_pairs(pair.source_lang, pair.target_lang)):
            language = get_language_name(pair.source_lang)
            raise UsageError(f"there are no built-in {language} sentences: run livesub calibrate with --text")
        if not sentences[0].target:
            origin = "livesub's sentences as the model itself translates them"
            await add_translations(translator, pair, sentences)
        if not any(sentence.links for sentence in sentences):
            origin += ", linked by multilingual BERT"
            await run_in_background(lambda: add_links(sentences))
        return cls(heads, await capture_samples(translator, pair, sentences, heads), origin)

    def select_heads(self, model: str) -> tuple[HeadSet, Ranking]:
        ranking = rank_heads(self.samples)
        if not ranking.best_indices:
            raise LivesubError(
                f"{model} has no head that follows the source: the best score is {ranking.scores.max():.2f}, "
                f"and the minimum is {MIN_SCORE}. It can still be used with --policy agreement"
            )
        if not ranking.stable:
            log.warning("the two halves of the text select different heads: calibrate with more sentences")
        head_set = HeadSet(
            origin=f"livesub calibrate, {len(self.samples)} sentences: {self.origin}",
            query=ranking.query,
            heads=[self.heads[index] for index in ranking.best_indices],
            scores=[round(float(ranking.scores[index]), 3) for index in ranking.best_indices],
        )
        return head_set, ranking
