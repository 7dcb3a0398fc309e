import dataclasses
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.viz import examples
from transformer import limits
from transformer.errors import UserError
from transformer.viz import Attention, AttentionMap
from transformer.viz.maps import label


def page_data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


@pytest.mark.parametrize(
    ("field", "shape"),
    [("weights", (2, 3, 7, 5)), ("weights", (5, 7)), ("keys", (2, 3, 7, 4)), ("visible", (7, 5))],
)
def test_an_array_that_does_not_fit_the_others_is_refused_by_name(field, shape):
    with pytest.raises(UserError, match=f"cross {field} must be"):
        dataclasses.replace(examples.translation()["cross"], **{field: np.ones(shape)})


def test_a_grid_that_does_not_fit_the_tokens_is_refused():
    with pytest.raises(UserError, match="needs 10 tokens"):
        dataclasses.replace(examples.vision(3, 4), grid=(3, 3))


def test_labels_show_what_would_be_invisible():
    tokens = [" dog", "  ", "", "a\n", "\0", "雪"]
    assert list(map(label, tokens)) == ["dog", "␣␣", "∅", "a↵", "<U+0000>", "雪"]


@pytest.mark.parametrize("spread", [0.7, 4.0])
def test_128_tokens_on_bert_base_take_under_six_megabytes(spread):
    """The hard cases to pack are even weights at one end, and wide scores at the other."""
    assert len(examples.bert_base(spread).html().encode()) < 6_000_000


def test_each_map_keeps_those_of_the_chosen_layers_that_it_has():
    def numbers(layers):
        maps = page_data(examples.translation().html(layers))["maps"]
        return {each["name"]: [layer["number"] for layer in each["layers"]] for each in maps}

    assert numbers([2, 0]) == {"encoder": [0, 2], "decoder": [0], "cross": [0]}
    assert numbers([2]) == {"encoder": [2]}


@pytest.mark.parametrize("layers", [[3], [-1], []])
def test_a_layer_that_no_map_has_is_refused(layers):
    with pytest.raises(UserError, match="layers from 0 to 2"):
        examples.translation().html(layers)


def test_past_the_limit_the_message_says_how_many_layers_fit(monkeypatch):
    attention = examples.encoder(examples.SOURCE, layers=4)
    monkeypatch.setattr(limits, "ATTENTION_PAGE_WEIGHTS", attention["encoder"].weights[:2].size)
    with pytest.raises(UserError, match="at most 2 of the layers"):
        attention.html([0, 1, 2])
    assert "at most 2 of the layers" in attention._repr_html_()
    assert attention.show([0, 3])._repr_html_().startswith("<iframe")


@pytest.mark.parametrize("name", ["page.html", "figure.png"])
def test_weights_that_are_not_numbers_are_refused_and_the_old_file_stays(name, tmp_path):
    broken = AttentionMap("encoder", ["a"], ["a"], np.full((1, 1, 1, 1), np.nan))
    (tmp_path / name).write_text("old")
    with pytest.raises(UserError, match="encoder weights"):
        Attention({"encoder": broken}).save(tmp_path / name)
    assert (tmp_path / name).read_text() == "old"


def test_the_file_name_chooses_the_format(tmp_path):
    attention = examples.encoder(examples.SOURCE, heads=1)
    attention.save(tmp_path / "a.html", layers=[1])
    attention.save(tmp_path / "a.png")
    assert (tmp_path / "a.html").read_text("utf-8") == attention.html([1])
    with Image.open(tmp_path / "a.png") as image:
        assert image.format == "PNG"
    with pytest.raises(UserError, match=r"\.html or \.png"):
        attention.save(tmp_path / "a.txt")
