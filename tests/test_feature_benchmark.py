"""The command that times every feature: its table, its checks and a rehearsal."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.comparison import cases, checks, results, side, table, unpacking
from tests.runs import ROOT

IGNORED = unpacking.IGNORED


def result(title, ours, theirs, **changes):
    """`ours` and `theirs` hold the seconds of each round's process, and those of its call."""
    row = {"precision": "float32", "peer": "Peer", "work": {}, "differences": []}
    row["ours"] = {"process": ours[0], "call": ours[1], "megabytes": [900, 1200]}
    row["theirs"] = {"process": theirs[0], "call": theirs[1], "megabytes": [300]}
    described = {"title": title, "size": "1 text", "tiny": False, "machine": "2 cores"}
    return described | {"rows": [row | changes]}


def table_rows(known):
    lines = [line for line in table.render(known).splitlines()[2:] if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_a_ratio_is_the_median_over_rounds_of_the_peers_time_over_ours():
    timed = result("embed", ([1, 2, 4], [0.5] * 3), ([8, 4, 12], [0.25] * 3), precision="int8")
    ratios = ["3.00 (2.00–8.00)", "0.50 (0.50–0.50)"]
    expected = ["embed, int8", "1 text", "Peer", *ratios, "2 / 0.5", "1,200 / 300"]
    assert table_rows({"embed": timed}) == [expected]


def test_rows_are_ordered_by_the_worse_of_their_two_ratios():
    known = {
        "a": result("level", ([1], [1]), ([1], [1])),
        "b": result("slow call", ([1], [4]), ([9], [1])),
        "c": result("no call", ([1], []), ([3], [])),
        "d": result("slow start", ([2], [1]), ([1], [9])),
    }
    rows = table_rows(known)
    assert [row[0] for row in rows] == ["slow call", "slow start", "level", "no call"]
    assert rows[-1][3:6] == ["3.00", "", "1"]


def test_a_peer_that_ran_once_stands_for_each_round_and_the_table_says_so():
    known = {"a": result("translate", ([10, 20, 50], [10] * 3), ([100], [90]))}
    assert table_rows(known)[0][3] == "5.00 (2.00–10.00)"
    assert "the peer ran once, for 100 s" in table.render(known)


def test_failures_and_unequal_work_are_named_under_the_table():
    differences = checks.differences(
        {"tokens": 90, "lines": 16, "bleu": 1, "least_cosine": 0.5},
        {"tokens": 100, "lines": 16, "bleu": 9},
    )
    assert differences == ["tokens 90 against 100", "a cosine of 0.500"]
    known = {"a": result("generate", ([1], [1]), ([1], [1]), differences=differences)}
    known["chat-small"] = {"tiny": False, "machine": "2 cores", "error": "It crashed."}
    shown = table.render(known)
    assert "the work differs, with tokens 90 against 100" in shown
    assert "`chat-small` failed" in shown


def test_storing_a_case_replaces_that_case_alone(tmp_path):
    path = tmp_path / "results.json"
    for name, value in ("a", 1), ("b", 2), ("a", 3):
        results.store(path, name, {"value": value})
    assert results.read(path) == {"a": {"value": 3}, "b": {"value": 2}}


def test_a_name_selects_the_cases_that_begin_with_it():
    chosen = [case.name for case in cases.select(["embed", "chat-small"])]
    assert chosen == ["chat-small", "embed-small", "embed-large"]
    with pytest.raises(LookupError, match="embedding"):
        cases.select(["embed", "embedding"])


def test_every_command_has_a_case(tmp_path):
    from transformer.cli import app

    (tmp_path / "input.txt").write_text("A text.\n")
    placed = (cases.Case(**vars(case) | {"folder": str(tmp_path)}) for case in cases.select([]))
    timed = {cases.command(case, "float32")[0] for case in placed}
    assert timed == {"--help", *(each.callback.__name__ for each in app.registered_commands)}


def test_answers_to_sorted_batches_return_to_their_places():
    texts = ["bb", "a", "dddd", "ccc", "ee"]
    batches = side.sorted_batches(texts, 2)
    assert batches == [[2, 3], [0, 4], [1]]
    assert side.in_order(batches, [[texts[n] for n in batch] for batch in batches]) == texts


def test_the_peer_gets_each_packed_example_with_its_own_labels():
    row = {"tokens": [5, 6, 7, 8, 9, 0], "segment_ids": [1, 1, 2, 2, 2, 0]}
    row |= {"places": [3, 1, 0], "labels": [30, 10, 99], "weights": [1, 1, 0]}
    found = unpacking.examples_of({name: np.array([x]) for name, x in row.items()})
    assert [[x.tolist() for x in example] for example in found] == [
        [[5, 6], [IGNORED, 10]],
        [[7, 8, 9], [IGNORED, 30, IGNORED]],
    ]


@pytest.mark.peers
def test_a_rehearsal_times_both_sides_on_the_same_work(tmp_path):
    out = tmp_path / "results.json"
    command = [sys.executable, ROOT / "benchmarks/features.py", "--out", out]
    settings = {"check": True, "text": True, "stdout": subprocess.PIPE}
    settings["env"] = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "HF_HUB_OFFLINE": "1"}
    names = ["generate-gpt2-large", "train-translation-small"]
    printed = subprocess.run([*command, *names, "--tiny", "--rounds", "1"], **settings).stdout

    known = json.loads(out.read_text())
    generated, trained = (known[name]["rows"][0]["work"] for name in names)
    assert generated["peer"] == {"lines": 3, "tokens": 12}
    assert generated["command"] == generated["python"] == generated["peer"] | {"same_answers": 1}
    assert trained["python"]["parameters"] == trained["peer"]["parameters"]
    assert trained["python"]["labels"] == pytest.approx(trained["peer"]["labels"], rel=0.15)
    assert len(table_rows(known)) == 2
    assert subprocess.run([*command, "--table"], **settings).stdout == printed
