"""The aligner service: assigns times to words."""

import itertools
import logging
from collections.abc import AsyncGenerator, Sequence

from livesub.aligner import dtw
from livesub.aligner.forced_aligner import ForcedAligner, NoAlignerError, assign_word_times, normalize_word
from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.messages.audio import decode_pcm
from livesub.models.model_loader import AsyncCache
from livesub.models.watchdog import ModelWatchdog
from livesub.runtime import metrics
from livesub.text.languages import get_language_name
from livesub.v1.messages_pb2 import Alignment, AlignRequest, Word

log = logging.getLogger(__name__)


async def register_service(bus: Bus, aligners: ModelWatchdog[ForcedAligner]) -> None:
    """A request without words only loads the aligner for its language."""
    support_by_lang = AsyncCache[bool]()

    async def handle_request(request: AlignRequest) -> AsyncGenerator[Alignment]:
        with metrics.WORK_SECONDS.labels(subjects.ALIGNER).time():
            alignment = await compute_alignment(request)
        yield alignment

    async def compute_alignment(request: AlignRequest) -> Alignment:
        if request.attention.rows:
            return Alignment(words=_divide_duration(request, *dtw.find_word_boundaries(request)))
        is_supported = await support_by_lang.get_or_create(request.lang, lambda: _load_aligner(request.lang, aligners))
        if is_supported and request.pcm and any(map(normalize_word, request.words)):
            aligner = await aligners.get_model(request.lang)
            arguments = decode_pcm(request.pcm), request.lang, request.words, request.live
            words = await aligners.run_call(aligner, lambda: aligner.align_words(*arguments), request.live)
            return Alignment(words=assign_word_times(request, words))
        offsets = list(itertools.accumulate(map(len, request.words), initial=0))
        return Alignment(words=_divide_duration(request, offsets, max(offsets[-1], 1)), estimated=True)

    await bus.register_handler(subjects.ALIGNER, AlignRequest, handle_request)


async def _load_aligner(lang: str, aligners: ModelWatchdog[ForcedAligner]) -> bool:
    """Return whether it supports `lang`."""
    try:
        aligner = await aligners.get_model(lang)
        if aligner.supports_language(lang):
            return True
        reason = f"{aligner.name} does not support it"
    except NoAlignerError as error:
        reason = str(error)
    log.warning("%s: word times are estimated, so sentences end only at pauses (%s)", get_language_name(lang), reason)
    return False


def _divide_duration(request: AlignRequest, boundaries: Sequence[int], total: int) -> list[Word]:
    """Time the request's words from `boundaries`, on a scale on which its audio runs from 0 to `total`."""
    times = [request.start_ms + (request.end_ms - request.start_ms) * boundary // total for boundary in boundaries]
    return [Word(text=text, start_ms=times[i], end_ms=times[i + 1]) for i, text in enumerate(request.words)]
