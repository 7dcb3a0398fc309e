import numpy as np
import pytest
from matplotlib import font_manager

from tests.viz import examples
from transformer import limits
from transformer.errors import UserError

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib only warns of a missing glyph.


def panels(figure):
    return {axes.get_title(): axes.images[-1].get_array() for axes in figure.axes if axes.images}


def texts(labels):
    return [each.get_text() for each in labels]


def test_the_default_is_every_head_of_the_last_cross_attention_layer():
    attention = examples.translation()
    drawn = panels(attention.figure())
    assert list(drawn) == [f"Layer 1, head {head}" for head in range(3)]
    np.testing.assert_array_equal(list(drawn.values()), attention["cross"].weights[1])


def test_the_mean_is_over_heads():
    attention = examples.translation()
    drawn = panels(attention.figure("encoder", layers=[0, 2], heads="mean"))
    np.testing.assert_allclose(list(drawn.values()), attention["encoder"].weights[::2].mean(1))


def test_patches_are_drawn_in_row_order_without_the_class_token():
    attention = examples.vision(3, 4)
    [drawn] = panels(attention.figure(heads=[2], token=5)).values()
    assert drawn.shape == (3, 4)
    assert drawn[1, 2] == attention["encoder"].weights[-1, 2, 5, 1 + 1 * 4 + 2]


def test_dollars_and_chinese_are_drawn_as_text():
    figure = examples.encoder(["$\\nosuch$", "$5^$", "雪地"], heads=1).figure()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert texts(figure.axes[0].get_xticklabels())[:2] == ["$\\nosuch$", "$5^$"]


def test_a_character_with_no_font_is_spelt_out_with_a_notice(monkeypatch, capsys):
    fonts = [font for font in font_manager.fontManager.ttflist if "DejaVu" in font.name]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    figure = examples.encoder(["a", "雪"], heads=1).figure()
    assert texts(figure.axes[0].get_yticklabels()) == ["a", "<U+96EA>"]
    assert "Install a font" in capsys.readouterr().err


def test_tokens_too_many_to_name_are_named_at_their_own_rows():
    axes = examples.encoder(list(map(str, range(300))), heads=1).figure().axes[0]
    assert 50 < len(axes.get_yticks()) < 300
    assert texts(axes.get_yticklabels()) == [str(int(row)) for row in axes.get_yticks()]


def test_too_many_panels_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "ATTENTION_FIGURE_PANELS", 5)
    with pytest.raises(UserError, match="6 panels"):
        examples.translation().figure(layers=[0, 1])
