"""Glossary parsing and term matching."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from livesub.errors import UsageError
from livesub.text import blocklist, glossary
from livesub.text.glossary import Glossary, read_glossary
from livesub.text.words import split_words
from livesub.v1.messages_pb2 import Term

EXPECTED_TERMS = {"Acme, Inc.": {}, "speech model": {"de": "Sprachmodell"}}


def parse_glossary(text, targets=("de",)):
    return {term.source: dict(term.translations) for term in read_glossary(text, "en", targets)}


@pytest.mark.parametrize(
    "text",
    [
        'en,de\n"Acme, Inc.",\nspeech model,Sprachmodell\n',
        "English;GERMAN\r\nAcme, Inc.;\r\n;\r\nspeech model;Sprachmodell",
        "Deutsch\tEN-us\n\tAcme, Inc.\nSprachmodell\tspeech model",
        "sep=;\nSource;Target\nAcme, Inc.\nspeech model;Sprachmodell",
        'Terms\nExported,today\n\n,Term,,German (de),Notes\n,"Acme, Inc.",,,"a\nb"\n,speech model,,Sprachmodell,',
        'Source (English);Translation;Owner\nAcme, Inc.;;me\n"speech\nmodel"; Sprachmodell ;you',
        "\ufeffTerms\n\n\ufeffen;de\nAcme, Inc.;\nspeech model;Sprachmodell",
        '## names\nen,de\n"Acme, Inc.",\nspeech\u00a0model,Sprachmodell',
        "en\tde\nAcme, Inc.\t\nspeech model\t\nen\tde\nSpeech Model\tSprachmodell",
    ],
)
def test_all_export_formats_parse_equally(text):
    assert parse_glossary(text) == EXPECTED_TERMS


@pytest.mark.parametrize("header", ["# Speakers\n", "Name\n", "Speakers\n\nEnglish\n"])
def test_single_column_is_a_name_list(header):
    assert parse_glossary(header + 'Zoë\n\n"Acme, Inc."\n', ["de", "fr"]) == {"Zoë": {}, "Acme, Inc.": {}}


@pytest.mark.parametrize("text", ['Zoë\n"Acme, Inc."', ";Zoë;\n;Acme, Inc.;", 'Zoë,\n"Acme, Inc.",'])
def test_name_list_needs_no_header(text):
    assert parse_glossary(text) == {"Zoë": {}, "Acme, Inc.": {}}


def test_unused_languages_are_kept_and_list_markers_are_not():
    assert parse_glossary("en,fr,zh\nmodel,modèle,模型") == {"model": {"fr": "modèle", "zh": "模型"}}
    assert parse_glossary("1. Zoë\n2. “Acme: Labs”") == {"Zoë": {}, "Acme: Labs": {}}


CELLS = st.text("xyé语 ,;\t\n\"'", max_size=8).map(lambda text: f"q{text}q")


@given(st.lists(CELLS, min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_csv_writer_output_round_trips(cells, separator, quoting):
    file, rows = io.StringIO(), [(f"{index} {cell}", cell) for index, cell in enumerate(cells)]
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([("en", "de"), *rows])
    assert parse_glossary(file.getvalue()) == {
        " ".join(source.split()): {"de": " ".join(text.split())} for source, text in rows
    }


@pytest.mark.parametrize(
    ("text", "targets", "message"),
    [
        ("model,Modell", ["de", "fr"], "line 1: 'model' .* under no header.*en,de,fr"),
        ("Modell;model\nUfer;shore", ["de"], "line 1: 'Modell' .* under no header"),
        ("Evening news,\nmodel,Modell", ["de"], "line 2: 'model' .* under no header"),
        ("cat,Katze\nEnglish,German\ndog,Hund", ["de"], "line 1: 'cat' may be a term above the header"),
        ("Evening news\n\nZoë\nAcme", ["de"], "line 1: 'Evening news' looks like a title"),
        ("Guests:\nZoë\nAcme", ["de"], "looks like a title"),
        ("shore = Ufer", ["de"], "line 1: .*a term and its translation"),
        ("en,de\nroof,Dach\nshore -> Ufer", ["de"], "line 3: .*a term and its translation"),
        ("shore: Ufer\nroof: Dach", ["de"], "line 1: .*a term and its translation"),
        ('{"shore": "Ufer"}', ["de"], "line 1: .*looks like JSON"),
        ("", ["de"], "has no terms"),
        ("en,de\n", ["de"], "has no terms"),
        ("source,target\nmodel,Modell", ["de", "fr"], "language is not named"),
        ("Zoë\nAcme, Inc.", ["de"], "line 2: 'Acme' .* quote it if it is one name"),
        ("en,de\nAcme, Inc.,Acme", ["de"], "line 2: .* more cells than the header"),
        ("de,fr\nModell,modèle", ["de"], "no column of English"),
        ("en,fr,Germn\na,b,c", ["de", "fr"], "'Germn' is not a language"),
        ("en,de,German\na,b,c", ["de"], "second column of German"),
        ("en,de\n,Modell", ["de"], "line 2: .* no term in English"),
        ("en,de\nbank,Bank\nBank,Ufer", ["de"], "line 3: 'Bank' has another German translation"),
        ('en,de\n"bank,Bank\nshore,Ufer', ["de"], "line 2: .* quote that does not close"),
        ("en,de\na\x1b,b", ["de"], "control character"),
    ],
)
def test_ambiguous_input_is_rejected_with_line_and_reason(text, targets, message):
    with pytest.raises(UsageError, match=message):
        parse_glossary(text, targets)


def test_limits_keep_session_within_one_message():
    assert glossary.MAX_BYTES + blocklist.MAX_BYTES + 2 * blocklist.MAX_ENTRIES < 900_000
    for text, message in [
        ("x\n" * 50_001, "50000 lines"),
        ("x" * 101, "100 characters"),
        ("x" * 2_000_001, "2000000 characters"),
        ("en,de\n" + "\n".join(map(str, range(10_001))), "10000 terms"),
        ("en,de\n" + "\n".join(f"{index},{'语' * 99}" for index in range(2100)), "600 kB"),
    ]:
        with pytest.raises(UsageError, match=message):
            parse_glossary(text)


def test_required_terms_are_the_longest_whole_matches_in_any_case():
    german = {"model": "Modell", "language model": "Sprachmodell", "times": "Mal", "C++": "C++", "模型": "M"}
    terms = Glossary(
        [*(Term(source=source, translations={"de": text}) for source, text in german.items()), Term(source="NY Times")]
    )

    def find_terms(text, lang="de"):
        return list(terms.find_required_terms(split_words(text), lang))

    assert terms.spellings == [*german, "NY Times"]
    assert find_terms("A Language-Model... in C++") == ["language model", "C++"]
    assert find_terms("Models remodel the NY Times in C") == find_terms("model", "fr") == []
    assert find_terms("这个模型很好") == ["模型"]
