import csv
import gzip
import io
import json
import unicodedata

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from transformer.config import DataConfig
from transformer.data.sources import Example, open_files
from transformer.errors import UserError

PAIR, LABELLED = ("source", "target"), ("text", "label")
ROWS = [("A café, please.", "Un café."), ("It is red.", "C'est rouge.")]
CSV = 'source,target\n"A café, please.",Un café.\nIt is red.,C\'est rouge.\n'
TSV = "source\ttarget\nA café, please.\tUn café.\nIt is red.\tC'est rouge.\n"
JSONL = "".join(json.dumps(dict(zip(PAIR, row, strict=True))) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    if isinstance(content, list):
        parquet.write_table(pyarrow.Table.from_pylist(content), name)
    else:
        with (gzip.open if name.endswith(".gz") else open)(name, "wb") as file:
            file.write(content.encode())
    return name


def read(files, fields=PAIR, **keys):
    return [example.values for example in open_files(files, fields, DataConfig(**keys))]


def test_unequal_files_are_refused_with_both_names_and_counts():
    files = [save("a.en", "x\n" * 5), save("a.de", "y\n" * 4 + "\n")]
    with pytest.raises(UserError, match=r"a\.en has 5 lines and a\.de has 4 lines"):
        open_files(files, PAIR, DataConfig())


def test_blank_lines_count_in_the_middle_and_not_at_the_end():
    files = [save("a.en", "a\n \nc\rc\n\n \n"), save("a.de.gz", "A\rA\r\nB\r\nC\u2028C")]
    source = open_files(files, PAIR, DataConfig())
    rows = [("a", "A\rA"), ("", "B"), ("c\rc", "C\u2028C")]
    assert list(source) == list(source) == [Example(r, "a.en", n) for n, r in enumerate(rows, 1)]
    assert read(files, ("source",))[:3] == [row[:1] for row in rows]


def test_patterns_pair_their_files_in_order_and_check_each_pair():
    for name, text in {"2.en": "c\n", "1.en": "a\nb\n", "1.de": "A\nB\n\n", "2.de": "C"}.items():
        save(name, text)
    assert read(["*.en", "*.de"]) == [("a", "A"), ("b", "B"), ("c", "C")]
    save("1.de", "A\n"), save("2.de", "B\nC\n")
    with pytest.raises(UserError, match=r"1\.en has 2 lines and 1\.de has 1"):
        read(["*.en", "*.de"])
    with pytest.raises(UserError, match=r"\*\.en matches 2 and 1\.de matches 1"):
        read(["*.en", "1.de"])


SAVED = {
    "plain.csv": CSV,
    "windows [1].CSV.gz": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "decomposed.csv": unicodedata.normalize("NFD", CSV),
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "tabs.csv": TSV,
    "commas.tsv": CSV,
    "titled.csv": "My phrases,,\n,,\n" + CSV.replace("\n", ",\n") + ",,\n\n",
    "joined.csv": CSV.replace("\nIt", "\n\ufeffsource,target\nIt"),
    "moved.csv": 'id, Target ,SOURCE\n1, Un café., "A café, please."\n2,C\'est rouge.,It is red.',
    "headless.csv": CSV.partition("\n")[2],
    "headless-semicolons.csv": TSV.partition("\n")[2].replace("\t", ";"),
    "plain.tsv": TSV,
    "quoted.tsv": '"' + TSV.strip().replace("\t", '"\t"').replace("\n", '"\n"') + '"',
    "headless-with-credit.txt": TSV.partition("\n")[2].replace("\n", "\tCC BY\n"),
    "plain.jsonl": JSONL,
    "untidy.jsonl.gz": "\ufeff" + JSONL.replace("source", "Source ", 1).replace("\n", "\r\n\r\n"),
    "plain.parquet": [{"id": 1, "Target": target, "source": source} for source, target in ROWS],
    "bytes.parquet": [{"source": s.encode(), "target": t.encode()} for s, t in ROWS],
}


@pytest.mark.parametrize("name", SAVED)
def test_any_saved_form_of_a_table_gives_the_same_examples(name):
    assert read(save(name, SAVED[name])) == ROWS


def test_tables_in_a_list_follow_one_another():
    assert read([save("a.csv", CSV), save("b.jsonl", JSONL)]) == ROWS + ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_keys_name_nested_columns(name):
    records = [{"translation": None}] + [{"translation": {"en": s, "fr": t}} for s, t in ROWS]
    save(name, records if "parquet" in name else "\n".join(map(json.dumps, records[::-1])))
    expected = sorted([("", ""), *ROWS])
    assert sorted(read(name, source="translation.en", target="translation.fr")) == expected
    assert sorted(read(name, source="en", target="fr")) == expected


def test_the_languages_of_a_named_set_need_not_be_columns():
    keys = {"dataset": "multi30k", "source": "fr", "target": "en"}
    assert read(save("a.csv", CSV), **keys) == ROWS
    save("b.csv", CSV.replace("source,target", "en,fr"))
    assert read("b.csv", **keys) == [row[::-1] for row in ROWS]
    with pytest.raises(UserError, match="no column 'fr'"):
        read("a.csv", source="fr")


def test_numbers_name_the_columns_of_a_table_with_no_header():
    save("a.tsv", "ham\tSee you soon\nspam\tWin a prize\n")
    assert read("a.tsv", LABELLED, text="2", label="1")[1] == ("Win a prize", "spam")


def test_a_quote_in_tsv_is_text_unless_a_spreadsheet_doubled_it():
    save("a.tsv", '"Never closed\ta b\nNext one"\tc d\n"Hi."\t"He said ""hi""."\n')
    assert read("a.tsv") == [
        ('"Never closed', "a b"),
        ('Next one"', "c d"),
        ('"Hi."', 'He said "hi".'),
    ]


def test_normalising_never_changes_the_structure_of_a_table():
    assert read(save("a.csv", "source;target\nτι\u037e;what?\n")) == [("τι;", "what?")]
    assert read(save("a.jsonl", '{"text": "a\\n\u0303b"}'), ("text",)) == [("a\n\u0303b",)]


def test_labels_stay_as_typed():
    labels = ["NA", "null", "007", "1.50", "true"]
    save("a.csv", "text,label\n" + "".join(f"some text, {label} \n" for label in labels))
    spelt = ['"NA"', '"null"', '"007"', "1.50", "true"]
    save("a.jsonl", "".join(f'{{"text": "some text", "label": {label}}}\n' for label in spelt))
    assert (
        read("a.csv", LABELLED) == read("a.jsonl", LABELLED) == [("some text", x) for x in labels]
    )


@pytest.mark.parametrize(
    ("name", "content", "row"),
    [
        ("a.csv", 'text,label\n"two\nlines",a\nb, \n', 4),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": "b", "label": null}', 3),
        ("a.parquet", [{"text": "a", "label": 0.0}, {"text": "b", "label": float("nan")}], 2),
    ],
)
def test_an_empty_label_is_named_by_file_and_row(name, content, row):
    with pytest.raises(UserError, match=f"{name}, row {row}, has an empty label"):
        read(save(name, content), LABELLED)


MISTAKES = [
    ("a.csv", CSV.replace("source,target", "en,fr"), "'en', 'fr'. Set data.source and data.target"),
    ("a.csv", "Phrases,\n" + CSV.replace("source,target", "en,fr"), "columns are 'en', 'fr'"),
    ("a.csv", CSV.replace("target", "French text"), "'French text'. Set data.target"),
    ("a.csv", "1,a b,c d\n2,e f,g h\n", "give numbers: data.source=1"),
    ("a.csv", "source,target,Target\na,b,c\n", "2 columns that could be 'target'"),
    ("a.csv", "a, b;c d\ne, f;g h\n", "separated by ',' or by ';'"),
    ("a.csv", CSV + "Yes, please.,Oui.\n", "line 4, has 3 cells"),
    ("a.csv", CSV + '"Open,x\nnext,y\n', "line 4, has a quote that does not close"),
    ("a.csv", "\n", "is empty"),
    ("a.tsv", TSV + "a\tb\tc\n", "line 4, has 3 cells.*stray tab"),
    ("a.tsv", TSV + 'a\t"two\nlines"\n', "line 5, looks like part of a quoted cell"),
    ("a.tsv", "no tabs here\n", "has only 1"),
    ("a.txt", "one side only\n", r"one file for each, as \[source,target\]"),
    ("a.json", '[{"source": "a", "target": "b"}]', "line 1, is not a JSON object"),
    ("a.jsonl", JSONL + '{"source": "a', "line 3, is not a JSON object"),
    ("a.jsonl", JSONL + '{"source": "a"}', "line 3, has no column 'target'"),
    ("a.jsonl", '{"source": ["a"], "target": "b"}', "row 1: source is not text"),
    ("a.jsonl", '{"source": "\\ud83d", "target": "b"}', "row 1: source is not text"),
    ("a.parquet", "not Parquet at all", "damaged or is not Parquet"),
    ("a.parquet", [{"en": "a", "fr": "b"}], "columns are 'en', 'fr'"),
    ("a.xlsx", "PK", "Save the sheet as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_an_unclear_file_gets_a_message_that_names_the_cause(name, content, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(save(name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("trian.csv", "Did you mean train.csv"),
        ("a.en,a.de", "with brackets"),
        (".", "is a folder"),
        ("-", "is a stream"),
        ("x" * 5000, "no file"),
        ((), "is empty"),
    ],
    ids=range(6),
)
def test_a_wrong_path_is_explained(files, message):
    save("train.csv", CSV)
    with pytest.raises(UserError, match=message):
        read(files)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_conversation_is_the_raw_list_as_json(name):
    record = {"messages": [{"role": "user", "content": " Hi ", "weight": 1}]}
    save(name, [record] if "parquet" in name else json.dumps(record))
    assert read(name, ("messages",)) == [(json.dumps(record["messages"]),)]


def test_a_conversation_is_cleaned_like_any_other_text():
    save("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "cafe\u0301\r\nnoir"}]}))
    [(turns,)] = read("a.jsonl", ("messages",))
    assert json.loads(turns) == [{"role": "user", "content": "caf\xe9\nnoir"}]


def test_a_plain_file_is_one_document_in_pieces_and_a_row_is_one_document():
    text = "  an indented line\n\n" * 120_000 + "end"
    files = [save("a.txt", text.replace("\n", "\r\n")), save("b.jsonl", '{"text": " x\\r\\ny"}')]
    *parts, row = open_files(files, ("text",), DataConfig(), documents=True)
    assert "".join(part.values[0] for part in parts) == text
    assert [part.continues for part in parts] == [False, True, True]
    assert parts[0].values[0].endswith("\n")
    assert parts[1].line == parts[0].values[0].count("\n") + 1
    assert row == Example((" x\ny",), "b.jsonl", 1, continues=False)


def test_a_fingerprint_follows_content_and_options_but_not_the_path():
    def fingerprint(files, **keys):
        return open_files(files, PAIR, DataConfig(**keys)).fingerprint()

    assert fingerprint(save("a.csv", CSV)) == fingerprint(save("b.csv", CSV), row_length=9)
    different = [
        fingerprint("a.csv"),
        fingerprint("a.csv", source="target", target="source"),
        fingerprint("a.csv", encoding="cp1252"),
        fingerprint(save("a.csv", CSV.replace("red", "rad"))),
        fingerprint([save("a.en", "a"), save("a.de", "b")]),
        fingerprint(["a.de", "a.en"]),
    ]
    assert len(set(different)) == len(different)


def write(kind, rows):
    records = [dict(zip(PAIR, row, strict=True)) for row in rows]
    if kind == "aligned":
        return [save(f"{n}.txt", "".join(row[n] + "\n" for row in rows)) for n in (0, 1)]
    if kind == "tsv":
        return save("a.tsv", "".join("\t".join(row) + "\n" for row in [PAIR, *rows]))
    if kind == "jsonl":
        return save("a.jsonl.gz", "\n".join(json.dumps(r, ensure_ascii=False) for r in records))
    if kind == "parquet":
        return save("a.parquet", records)
    text = io.StringIO()
    csv.writer(text, delimiter=kind).writerows([PAIR, *rows])
    return save("a.csv", text.getvalue())


@pytest.mark.parametrize("kind", ["aligned", "tsv", ",", ";", "jsonl", "parquet"])
def test_random_unicode_comes_back_aligned(kind):
    awkward = st.sampled_from("\"',;|\\\t\r\n\v\f\x85\u2028\u2029\u0301\u037e ")
    banned = {"aligned": "\n\0", "tsv": "\n\t"}.get(kind, "") + "\ufeff"
    letters = (st.characters(codec="utf-8") | awkward).filter(lambda c: c not in banned)
    cell = st.lists(letters, max_size=20).map("".join).filter(str.strip)
    cell = cell.filter(lambda text: "\r\n" not in text and not (kind == "tsv" and '""' in text))

    @given(st.lists(st.tuples(cell, cell), min_size=1, max_size=20))
    def round_trip(rows):
        expected = [tuple(unicodedata.normalize("NFC", text).strip() for text in r) for r in rows]
        assert read(write(kind, rows)) == expected

    round_trip()
