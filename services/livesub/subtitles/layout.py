"""Lays out one language's commits as timed cues. No I/O; times are session milliseconds."""

from collections import deque
from dataclasses import dataclass, replace

from babel import Locale, localedata

from livesub.config.plans import LayoutOptions
from livesub.subtitles.line_breaking import Word, normalize_line, split_line
from livesub.text.languages import uses_spaces
from livesub.v1.messages_pb2 import Commit

RIGHT_TO_LEFT_MARK = "\u200f"  # Starts each line of a right-to-left language.
PAUSE_MS = 3000  # A live screen clears this long after its last word.
MAX_BACKLOG_MS = 4000  # How long a live word may wait for earlier text to be read.
FILE_PAUSE_MS, FILE_BACKLOG_MS = 1000, 1500
MIN_CUE_MS, MAX_CUE_MS = 840, 7000
MIN_DISPLAY_MS_PER_CELL = 20  # Narrow live lines may leave before MIN_CUE_MS, or they could not keep up.

# Characters per line, characters per second, and cells per character.
_DEFAULT_METRICS = (42, 21, 1)
_LANGUAGE_METRICS = {"en": (42, 20, 1), "zh": (16, 9, 2), "yue": (16, 9, 2), "ja": (13, 4, 2), "ko": (16, 12, 2)}
_CLAUSE_MARKS = tuple(",;:，、；：،")


@dataclass(frozen=True)
class Cue:
    start_ms: int
    end_ms: int
    lines: tuple[str, ...]


@dataclass
class _Row:
    text: str
    cell_count: int = 0
    displayed_ms: int = 0  # When its last word appeared.
    read_ms: int = 0  # When a viewer finishes reading it.


class Layout:
    """The video is `delay_ms` behind the session. None selects file layout: whole lines, timed to their speech."""

    def __init__(self, lang: str, options: LayoutOptions, delay_ms: int | None) -> None:
        columns, characters_per_s, self._cells_per_character = _LANGUAGE_METRICS.get(lang, _DEFAULT_METRICS)
        self._width = (options.columns or columns) * self._cells_per_character
        self._ms_per_cell = 1000 / (options.characters_per_s or characters_per_s) / self._cells_per_character
        self._height, self._delay_ms, self._is_file = options.rows, delay_ms, delay_ms is None
        self._is_block = options.style == "block" if options.style else self._is_file
        self._backlog_ms = FILE_BACKLOG_MS if self._is_file else MAX_BACKLOG_MS
        self._min_display_ms = MIN_CUE_MS if self._is_file else min(MIN_CUE_MS, MIN_DISPLAY_MS_PER_CELL * self._width)
        is_right_to_left = localedata.exists(lang) and Locale.parse(lang).text_direction == "rtl"
        self._line_prefix = RIGHT_TO_LEFT_MARK * is_right_to_left
        self._uses_spaces = uses_spaces(lang)
        self._cues: deque[Cue] = deque()  # Not yet popped. The last one ends at `_clear_ms`.
        self._rows: list[_Row] = []  # The rows of the last cue.
        self._earliest_ms = 0  # No word may be placed before this time.
        self._clear_ms = 0  # When the screen clears unless more text arrives.
        self._after_space = self._after_opening_mark = False
        self._sentence_ended = self._interrupted = False

    def add_commit(self, commit: Commit) -> None:
        available_ms = 0 if self._delay_ms is None else commit.audio_ms - self._delay_ms
        if commit.clear and not self._is_file:
            self._clear_screen(max(available_ms, self._earliest_ms))
        text = " " * self._after_space + normalize_line(commit.text)
        words = list(split_line(text, self._width - self._cells_per_character))
        duration_ms, cell_offset = max(0, commit.end_ms - commit.start_ms), 0
        total_cells = sum(word.cell_count for word in words) or 1
        for word in words:
            start_ms = commit.start_ms + duration_ms * cell_offset // total_cells
            cell_offset += word.cell_count
            end_ms = commit.start_ms + duration_ms * cell_offset // total_cells
            may_gain_mark = word is words[-1] and not commit.final
            self._place_word(word, max(start_ms, available_ms, self._earliest_ms), end_ms, may_gain_mark)
        self._after_space = text.endswith(" ")
        self._sentence_ended |= commit.final
        self._interrupted |= commit.gap or commit.clear

    def pop_cues(self, until_ms: int) -> list[Cue]:
        """Remove and return the cues before `until_ms`, clipped to it. No later word is placed before it."""
        cues = []
        while self._cues and self._cues[0].start_ms < until_ms:
            cue = self._cues.popleft()
            cues.append(replace(cue, end_ms=min(cue.end_ms, until_ms)))
            if cue.end_ms > until_ms:
                self._cues.appendleft(replace(cue, start_ms=until_ms))
        self._earliest_ms = max(self._earliest_ms, until_ms)
        return cues

    def pop_finalized_cues(self) -> list[Cue]:
        """Remove and return all cues but the last, which further text may extend."""
        return [self._cues.popleft() for _ in range(len(self._cues) - 1)]

    @property
    def next_cue(self) -> Cue | None:
        """The first cue not yet popped, in its current state."""
        return self._cues[0] if self._cues else None

    def _place_word(self, word: Word, due_ms: int, speech_end_ms: int, may_gain_mark: bool) -> None:
        last_row = self._rows[-1] if self._rows else _Row("")
        display_ms, read_ms = max(due_ms, last_row.displayed_ms), last_row.read_ms
        attaches = word.is_closing or (not word.has_leading_space and (self._after_opening_mark or self._uses_spaces))
        if attaches and self._fits_in_row(word, reserved_columns=-2 * word.is_closing):
            pass  # This redisplays a row that has left the screen, because a lone mark is meaningless.
        elif display_ms >= self._clear_ms:
            self._rows = []
        elif self._needs_new_screen(due_ms, speech_end_ms):
            display_ms, self._rows = max(display_ms, self._get_removal_ms(last_row, due_ms)), []
        elif not self._fits_in_row(word, reserved_columns=int(may_gain_mark)):
            display_ms = max(display_ms, self._break_line(due_ms))
        if not self._rows:
            self._rows.append(_Row(self._line_prefix))
        row = self._rows[-1]
        if self._is_file and self._cues and (row is last_row or (self._is_block and len(self._rows) > 1)):
            display_ms = self._cues[-1].start_ms  # The word joins a cue that appears all at once.
        space = " " * (word.has_leading_space and row.text != self._line_prefix)
        row.text += space + word.text
        row.cell_count += len(space) + word.cell_count
        reading_ms = round((len(space) + word.cell_count) * self._ms_per_cell)
        if self._is_file and row is not last_row and display_ms > last_row.displayed_ms:
            read_ms = display_ms  # A cue does not inherit the previous cue's remaining reading time.
        row.displayed_ms, row.read_ms = display_ms, min(max(read_ms, display_ms) + reading_ms, display_ms + MAX_CUE_MS)
        if self._is_file:
            self._clear_ms = max(speech_end_ms + FILE_PAUSE_MS, row.read_ms, display_ms + MIN_CUE_MS)
            self._clear_ms = min(self._clear_ms, display_ms + MAX_CUE_MS)
        else:
            self._clear_ms = max(display_ms + PAUSE_MS, row.read_ms)
        self._truncate_cues(display_ms)
        self._cues.append(Cue(display_ms, self._clear_ms, tuple(row.text for row in self._rows)))
        self._after_opening_mark, self._sentence_ended, self._interrupted = word.is_opening, False, False

    def _fits_in_row(self, word: Word, reserved_columns: int) -> bool:
        """`reserved_columns` stay free for later punctuation. A negative count allows an overhang."""
        capacity = self._width - reserved_columns * self._cells_per_character
        return bool(self._rows) and self._rows[-1].cell_count + word.has_leading_space + word.cell_count <= capacity

    def _needs_new_screen(self, due_ms: int, speech_end_ms: int) -> bool:
        last_row = self._rows[-1]
        if self._interrupted or (self._is_file and speech_end_ms > last_row.displayed_ms + MAX_CUE_MS):
            return True
        if not self._is_block or last_row.displayed_ms + self._min_display_ms > due_ms + FILE_PAUSE_MS:
            return False  # Late text fills the screen to catch up.
        is_nearly_full = len(self._rows) == self._height and last_row.cell_count > self._width // 2
        return self._sentence_ended or (is_nearly_full and last_row.text.endswith(_CLAUSE_MARKS))

    def _break_line(self, due_ms: int) -> int:
        """Start a new row, and return the earliest time at which it may appear."""
        earliest_ms = removed_count = 0
        if len(self._rows) == self._height:
            removed_count = self._height if self._is_block else 1
            earliest_ms = self._get_removal_ms(self._rows[removed_count - 1], due_ms)
        if self._is_file and not self._is_block:
            earliest_ms = max(earliest_ms, self._rows[-1].displayed_ms + MIN_CUE_MS)
        self._rows = [*self._rows[removed_count:], _Row(self._line_prefix)]
        return earliest_ms

    def _get_removal_ms(self, row: _Row, due_ms: int) -> int:
        """A row leaves once it is read or the backlog limit expires, but not before its minimum display time."""
        return max(row.displayed_ms + self._min_display_ms, min(row.read_ms, due_ms + self._backlog_ms))

    def _clear_screen(self, time_ms: int) -> None:
        self._truncate_cues(time_ms)
        self._rows, self._earliest_ms, self._clear_ms = [], time_ms, time_ms

    def _truncate_cues(self, time_ms: int) -> None:
        while self._cues and self._cues[-1].start_ms >= time_ms:
            self._cues.pop()
        if self._cues and self._cues[-1].end_ms > time_ms:
            self._cues[-1] = replace(self._cues[-1], end_ms=time_ms)
