import asyncio
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.config.plans import LayoutOptions
from livesub.subtitles.layout import MAX_BACKLOG_MS, MAX_CUE_MS, MIN_CUE_MS, PAUSE_MS, Cue, Layout
from livesub.subtitles.line_breaking import count_cells, normalize_line
from livesub.subtitles.live import stream_screens
from livesub.v1.messages_pb2 import Commit

END_OF_TIME_MS = 10**12
seeded_settings = settings(max_examples=120, derandomize=True, deadline=None)


def create_commit(text, start_ms=0, end_ms=None, audio_ms=None, **flags):
    end_ms = start_ms if end_ms is None else end_ms
    return Commit(text=text, start_ms=start_ms, end_ms=end_ms, audio_ms=audio_ms or end_ms, **flags)


def lay_out_commits(commits, lang="de", delay_ms=0, **options):
    layout = Layout(lang, LayoutOptions(**options), delay_ms)
    for commit in commits:
        layout.add_commit(commit)
    return layout.pop_cues(END_OF_TIME_MS)


def create_numbered_words(count):
    return " ".join(f"w{number:04}" for number in range(count))


def get_first_display_times(cues):
    return {word: cue.start_ms for cue in reversed(cues) for line in cue.lines for word in line.split()}


@pytest.mark.parametrize(
    ("delay_ms", "expected_starts_ms"), [(6000, [10_000, 11_000]), (2500, [10_500, 11_000]), (0, [13_000, 13_000])]
)
def test_words_align_with_speech_within_the_delay(delay_ms, expected_starts_ms):
    display_times = get_first_display_times(
        lay_out_commits([create_commit("eins zwei", 10_000, 12_000, 13_000)], delay_ms=delay_ms)
    )
    assert [display_times["eins"], display_times["zwei"]] == expected_starts_ms


def test_a_line_grows_rolls_up_and_clears_after_a_pause():
    commits = [
        create_commit("eins", 0),
        create_commit(" zwei", 1000),
        create_commit(" drei", 2000),
        create_commit(" sieben", 3000),
        create_commit(" acht", 9000),
    ]
    assert lay_out_commits(commits, columns=10) == [
        Cue(0, 1000, ("eins",)),
        Cue(1000, 2000, ("eins zwei",)),
        Cue(2000, 3000, ("eins zwei", "drei")),
        Cue(3000, 3000 + PAUSE_MS, ("drei", "sieben")),
        Cue(9000, 9000 + PAUSE_MS, ("acht",)),
    ]


def test_file_layout_has_one_block_per_sentence():
    commits = [
        create_commit("Guten", 1000, 1500, 4000),
        create_commit(" Tag.", 1500, 2000, 5000, final=True),
        create_commit(" Ja.", 2500, 2600),
    ]
    assert lay_out_commits(commits, delay_ms=None) == [Cue(1000, 2500, ("Guten Tag.",)), Cue(2500, 3600, ("Ja.",))]


@pytest.mark.parametrize("delay_ms", [0, None])
@pytest.mark.parametrize("length", range(13, 19))
def test_late_chinese_punctuation_never_starts_a_line(length, delay_ms):
    commits = [
        create_commit("字" * length),
        create_commit("。", 500),
        create_commit("”", 600),
        create_commit("好", 700),
    ]
    cues = lay_out_commits(commits, "zh", delay_ms)
    assert not [line for cue in cues for line in cue.lines if line[0] in "。”"]
    assert all(len(line.removesuffix("”")) <= 16 for cue in cues for line in cue.lines)
    assert "".join(cues[-1].lines) == "字" * length + "。”好"


@pytest.mark.parametrize(
    ("lang", "text", "lines"),
    [
        ("zh", "一二三四五六七「八」", ("一二三四五六七", "「八」")),
        ("zh", "一二三四五六七八。", ("一二三四五六七", "八。")),
        ("zh", "一二三四五六七Python好", ("一二三四五六七", "Python好")),
        ("ja", "あいうえおかきちょっと", ("あいうえおかき", "ちょっと")),
        ("ko", "안녕하세요 반갑습니다", ("안녕하세요", "반갑습니다")),
        ("fr", "Ah bravo !", ("Ah", "bravo !")),
        ("de", "Donaudampfer", ("Donauda", "mpfer")),
        ("de", "e\u0301" * 9, ("e\u0301" * 7, "e\u0301" * 2)),
        ("he", "OK שלום עולם", ("\u200fOK שלום", "\u200fעולם")),
    ],
)
def test_lines_break_at_allowed_positions(lang, text, lines):
    assert lay_out_commits([create_commit(text, final=True)], lang, columns=8)[-1].lines == lines


def test_burst_is_paced_at_reading_speed():
    first, second = lay_out_commits([create_commit(create_numbered_words(21), final=True)])
    assert first.end_ms == second.start_ms == pytest.approx(41 / 21 * 1000, abs=10)
    assert second.lines[0] == first.lines[1]


@pytest.mark.parametrize("style", ["roll-up", "block"])
def test_a_speaker_at_twice_the_reading_speed_leaves_a_bounded_backlog(style):
    commits = [create_commit(f" w{index:04}", index * 140, final=index % 9 == 0) for index in range(2000)]
    display_times = get_first_display_times(lay_out_commits(commits, style=style))
    assert max(display_times[commit.text[1:]] - commit.audio_ms for commit in commits) <= MAX_BACKLOG_MS


def test_clear_drops_the_screen_and_the_backlog_but_nothing_from_a_file():
    commits = [create_commit(create_numbered_words(100)), Commit(clear=True, audio_ms=500), create_commit(" neu", 700)]
    assert [(cue.start_ms, cue.end_ms, cue.lines[0][:5]) for cue in lay_out_commits(commits)] == [
        (0, 500, "w0000"),
        (700, 700 + PAUSE_MS, "neu"),
    ]
    assert len(get_first_display_times(lay_out_commits(commits, delay_ms=None))) == 101


def test_late_commit_starts_after_popped_cues():
    layout = Layout("de", LayoutOptions(), 6000)
    assert layout.pop_cues(5000) == []
    layout.add_commit(create_commit("spät", 1000, 2000))
    assert layout.pop_cues(5500) == [Cue(5000, 5500, ("spät",))]


LAYOUT_OPTIONS = st.builds(
    LayoutOptions,
    style=st.sampled_from(["roll-up", "block"]),
    columns=st.none() | st.integers(8, 50),
    rows=st.integers(1, 4),
    characters_per_s=st.none() | st.floats(1, 100),
)


@st.composite
def generate_commits(draw, lang):
    """Generate commits in which every letter is unique, so that each can be traced."""
    letters = iter(map(chr, range(0x4E00, 0x9000) if lang == "zh" else range(0x1401, 0x1660)))
    commits, now_ms = [], 0
    for _ in range(draw(st.integers(1, 12))):
        lengths = draw(st.lists(st.integers(1, 12), max_size=4))
        text = "".join(" " * (lang != "zh") + "".join(next(letters) for _ in range(length)) for length in lengths)
        start_ms = now_ms + draw(st.sampled_from([0, 0, 300, 5000]))
        now_ms = start_ms + draw(st.sampled_from([0, 200, 1500, 9000]))
        commits.append(create_commit(text, start_ms, now_ms, now_ms + 900, final=draw(st.booleans())))
    return commits


LANG_AND_COMMITS = st.sampled_from(["de", "zh"]).flatmap(lambda lang: st.tuples(st.just(lang), generate_commits(lang)))


@seeded_settings
@given(LANG_AND_COMMITS, LAYOUT_OPTIONS, st.sampled_from([None, 0, 1500, 30_000]))
def test_all_text_shows_once_in_order_within_limits_and_never_moves(lang_and_commits, options, delay_ms):
    lang, commits = lang_and_commits
    cues = lay_out_commits(commits, lang, delay_ms, **options.model_dump())
    assert all(cue.end_ms <= next_cue.start_ms for cue, next_cue in pairwise(cues))
    columns, previous_letters = {}, set()
    for cue in cues:
        assert cue.start_ms < cue.end_ms
        assert delay_ms is not None or MIN_CUE_MS <= cue.end_ms - cue.start_ms <= MAX_CUE_MS
        assert 1 <= len(cue.lines) <= options.rows
        for line in cue.lines:
            assert 0 < len(line) <= (options.columns or {"de": 42, "zh": 16}[lang])
            for column, letter in enumerate(line):
                if letter != " ":
                    assert letter not in columns or letter in previous_letters or lang == "de"
                    assert columns.setdefault(letter, column) == column
        previous_letters = set("".join(cue.lines))
    assert "".join(columns) == "".join(commit.text for commit in commits).replace(" ", "")


def merge_adjacent_cues(cues):
    merged = []
    for cue in cues:
        continues = merged and (merged[-1].end_ms, merged[-1].lines) == (cue.start_ms, cue.lines)
        merged.append(Cue(merged.pop().start_ms, cue.end_ms, cue.lines) if continues else cue)
    return merged


@seeded_settings
@given(LANG_AND_COMMITS, LAYOUT_OPTIONS, st.sampled_from([0, 1500, 30_000]), st.randoms(use_true_random=False))
def test_cues_are_independent_of_pop_times(lang_and_commits, options, delay_ms, random):
    lang, commits = lang_and_commits
    commits.insert(index := random.randrange(len(commits)), Commit(clear=True, audio_ms=commits[index].audio_ms))
    layout, popped = Layout(lang, options, delay_ms), []
    for commit in commits:
        popped += layout.pop_cues(commit.audio_ms - delay_ms - random.choice([0, 1, 700, 9000]))
        layout.add_commit(commit)
    assert merge_adjacent_cues(popped + layout.pop_cues(END_OF_TIME_MS)) == lay_out_commits(
        commits, lang, delay_ms, **options.model_dump()
    )


@seeded_settings
@given(
    st.lists(st.text() | st.text("a «»(「。」字!? \n\u0301\u200d👩"), max_size=6), st.sampled_from(["de", "zh", "th"])
)
def test_no_character_of_any_text_is_lost_from_a_file(texts, lang):
    lines = [line for cue in lay_out_commits(map(create_commit, texts), lang, None, columns=8) for line in cue.lines]
    assert "".join(lines).replace(" ", "") == normalize_line("".join(texts)).replace(" ", "")
    assert all(line.strip(" ") and count_cells(line) <= (20 if lang == "zh" else 10) for line in lines)


def play_commits(timed_commits, delay_ms=0):
    """Return (second, lines) for each screen, using a virtual clock."""
    loop, now_s = asyncio.SelectorEventLoop(), 0.0

    def advance_clock(timeout_s):
        nonlocal now_s
        now_s += timeout_s and max(timeout_s, 1e-4)
        return []

    async def emit_commits():
        for at_s, commit in timed_commits:
            await asyncio.sleep(at_s - now_s)
            yield commit

    async def collect_screens():
        return [
            (round(now_s, 1), lines) async for lines in stream_screens(emit_commits(), "de", LayoutOptions(), delay_ms)
        ]

    loop.time, loop._selector.select = lambda: now_s, advance_clock
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(collect_screens())


def test_screens_follow_a_session_joined_late_and_across_an_outage():
    hour_ms = 3_600_000
    commits = [
        (1, create_commit("eins", hour_ms, hour_ms + 500, hour_ms + 2000)),
        (2.4, create_commit(" zwei", hour_ms + 1000, hour_ms + 1500, hour_ms + 3000)),  # Late, but within the delay.
        (60, create_commit(" drei", hour_ms + 2000, hour_ms + 2500, hour_ms + 4000)),
        (60, Commit(last=True)),
    ]
    assert play_commits(commits, 5000) == [(4, ("eins",)), (5, ("eins zwei",)), (8, ()), (63, ("drei",)), (66, ())]


def test_screens_of_a_source_faster_than_real_time_lose_nothing():
    screens = play_commits([(index / 100, create_commit(f" w{index:04}", index * 1000)) for index in range(200)])
    assert (
        list(dict.fromkeys(" ".join(" ".join(lines) for _, lines in screens).split()))
        == create_numbered_words(200).split()
    )
    assert screens[-1][1] == () and screens[-1][0] < 30


def test_clear_empties_the_screen_immediately():
    screens = play_commits(
        [(1, create_commit(create_numbered_words(100), 50_000)), (1.5, Commit(clear=True)), (9, Commit(last=True))]
    )
    assert [(at_s, len(lines)) for at_s, lines in screens] == [(1, 2), (1.5, 0)]
