"""The page in headless Chromium. Every test also fails on a console message or a request."""

import dataclasses
import shutil

import numpy as np
import pytest

from tests.viz import examples
from transformer.viz import Attention, AttentionMap

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def visit(browser, tmp_path):
    page = browser.new_page(offline=True)
    file = tmp_path / "page.html"
    problems, requests = [], set()
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requests.add(request.url))

    def visit(html):
        file.write_text(html, "utf-8")
        page.goto(file.as_uri())
        return page

    yield visit
    page.close()
    assert problems == []
    assert requests == {file.as_uri()}


def settle(page):
    page.locator("main[aria-busy=false]").wait_for()
    return page


def press(page, *names):
    for name in names:
        settle(page).get_by_role("button", name=name, exact=True).click()
    return settle(page)


def point(page, query):
    page.locator(".query").nth(query).hover()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def printed(weights):
    return [f"{weight:.3f}" for weight in weights]


def pixels(canvas):
    read = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"
    return np.reshape(canvas.evaluate(read), (-1, 4))


def shades(canvas):
    red, _, blue, alpha = pixels(canvas).T
    return np.where(red > blue, -1, 1) * alpha / 255


@pytest.mark.parametrize("name", ["encoder", "decoder", "cross"])
def test_pointing_at_a_token_shows_the_models_own_weights(visit, name):
    attention = examples.translation()
    page = press(visit(attention.html()), name, "Layer 1, head 2")
    for query, weights in enumerate(attention[name].weights[1, 2]):
        point(page, query)
        assert texts(page, ".key .weight") == printed(weights)
        heaviest = attention[name].key_tokens[weights.argmax()].strip()
        assert texts(page, ".chip")[0] == f"{heaviest} {weights.max():.3f}"


def test_the_keyboard_alone_opens_a_head_reaches_a_token_and_goes_back(visit):
    attention = examples.encoder(examples.SOURCE)
    page = settle(visit(attention.html()))
    to_grid = ["Tab"] * (page.locator("nav button").count() + 1)
    for key in [*to_grid, "ArrowDown", "ArrowRight", "Enter", "End", "ArrowUp"]:
        settle(page).keyboard.press(key)
    assert texts(page, ".key .weight") == printed(attention["encoder"].weights[1, 1, -2])
    for key in ["Escape", "Escape"]:
        settle(page).keyboard.press(key)
    assert settle(page).locator(":focus").get_attribute("aria-label") == "Layer 1, head 1"


def test_the_heat_map_shades_and_names_each_cell_by_its_weight(visit):
    attention = examples.translation()
    weights = attention["cross"].weights[0, 0]
    page = press(visit(attention.html()), "cross", "Heat map")
    canvas = page.locator(".cells canvas")
    np.testing.assert_allclose(shades(canvas) ** 2 * weights.max(), weights.ravel(), atol=0.005)
    cell = canvas.bounding_box()["width"] / weights.shape[1]
    canvas.hover(position={"x": 5.5 * cell, "y": 2.5 * cell})
    assert texts(page, "#readout") == [f"雪地 looks at snow {weights[2, 5]:.3f} "]


def test_the_steps_show_the_models_vectors_scores_mask_and_output(visit):
    attention = examples.translation()
    decoder = attention["decoder"]
    page = press(visit(attention.html()), "decoder", "Steps")
    page.select_option("#layer", "1")
    settle(page).select_option("#head", "2")
    point(settle(page), 2)
    scores = np.array(texts(page, "td.score"), float)
    np.testing.assert_allclose(scores, decoder.scores[1, 2, 2], atol=0.0051)
    assert texts(page, "td.mask") == ["yes"] * 3 + ["no: −∞"] * 2
    assert texts(page, "td.weight") == printed(decoder.weights[1, 2, 2])

    queries, keys, values = (
        np.clip(part[1, 2] / (3 * np.sqrt(np.mean(part[1, 2] ** 2))), -1, 1)
        for part in (decoder.queries, decoder.keys, decoder.values)
    )
    rows = [vector for pair in zip(keys, values, strict=True) for vector in pair]
    expected = [queries[2], *rows, decoder.weights[1, 2, 2] @ values]
    drawn = [shades(canvas) for canvas in page.locator(".vector").all()]
    np.testing.assert_allclose(drawn, expected, atol=0.5 / 7 + 0.01)


def test_the_steps_leave_out_what_the_model_did_not_give(visit):
    additive = dataclasses.replace(examples.translation()["cross"], queries=None, keys=None)
    own = AttentionMap("encoder", ["a"], ["a", "b"], np.array([[[[-0.25, 70.125]]]]))
    page = press(visit(Attention({"cross": additive, "encoder": own}).html()), "Steps")
    assert texts(page, "[data-step]") == ["Score", "Mask", "Weight", "Value", "Output"]
    assert texts(press(page, "encoder"), "[data-step]") == ["Weight"]
    assert texts(page, "td.weight") == ["-0.250", "70.125"]


def test_a_model_with_one_head_opens_on_it(visit):
    page = settle(visit(examples.encoder(examples.SOURCE, layers=1, heads=1).html()))
    assert texts(page, "#views [aria-pressed=true]") == ["Lines"]


def test_each_layer_shows_its_own_mask(visit):
    visible = np.array([[[True, True]], [[False, True]]])
    local = AttentionMap("decoder", ["b"], ["a", "b"], np.ones((2, 1, 1, 2)), visible=visible)
    page = press(visit(Attention({"decoder": local}).html()), "Layer 1, head 0", "Steps")
    assert texts(page, "td.mask") == ["no: −∞", "yes"]


@pytest.mark.parametrize("framed", [False, True])
def test_markup_in_tokens_appears_as_typed(visit, framed):
    attention = examples.encoder(examples.AWKWARD)
    page = visit(attention._repr_html_() if framed else attention.html())
    page = page.frame_locator("iframe") if framed else page
    for view in ["Lines", "Heat map", "Steps"]:
        point(press(page, view), 0)
        assert texts(page, "main bdi") == examples.AWKWARD * 2
        assert texts(page, "#readout b") == ["</script>"]


def test_two_pages_in_one_notebook_do_not_interfere(visit):
    records = [examples.encoder(examples.SOURCE), examples.encoder(examples.TARGET)]
    notebook = visit("<meta charset=utf-8>" + "".join(each._repr_html_() for each in records))
    frames = [frame.content_frame for frame in notebook.locator("iframe").all()]
    press(frames[0], "Layer 1, head 0", "runs")
    press(frames[1], "Layer 0, head 2", "在")
    assert texts(frames[0], ".key .weight") == printed(records[0]["encoder"].weights[1, 0, 2])
    assert texts(frames[1], ".key .weight") == printed(records[1]["encoder"].weights[0, 2, 1])
    assert notebook.evaluate("document.styleSheets.length") == 0


def test_a_patch_lights_the_picture_by_its_weights(visit):
    attention = examples.vision(3, 4)
    page = press(visit(attention.html()), "Layer 1, head 2")
    image = page.locator(".pictures img").first.bounding_box()
    page.mouse.move(image["x"] + image["width"] * 2.5 / 4, image["y"] + image["height"] * 1.5 / 3)
    assert texts(page, "#readout b") == ["1,2"]
    weights = attention["encoder"].weights[1, 2, 1 + 1 * 4 + 2, 1:]
    light = pixels(page.locator(".pictures canvas"))[:, 3] / 255
    np.testing.assert_allclose(light * weights.max(), weights, atol=0.003)


def test_drawings_follow_a_change_of_theme(visit):
    page = settle(visit(examples.encoder(["alone"]).html()))
    light = pixels(page.locator("canvas").first)[0, :3]
    before = page.query_selector("canvas")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("canvas => !canvas.isConnected", arg=before)
    assert (pixels(settle(page).locator("canvas").first)[0, :3] > light).all()


@pytest.mark.parametrize(
    "make",
    [examples.bert_base, lambda: examples.vision(14, 14, layers=12, heads=12, width=64)],
    ids=["bert", "vit"],
)
def test_full_size_pages_keep_their_weights_and_round_scores_as_they_say(visit, make):
    attention = make()
    page = press(visit(attention.html()), "Layer 11, head 11", "Steps")
    point(page, 20)
    assert texts(page, "td.weight") == printed(attention["encoder"].weights[11, 11, 20])
    assert "Scores are rounded to the nearest 0.5." in texts(page, ".note")[0]
    scores = np.array(texts(page, "td.score"), float)
    np.testing.assert_allclose(scores, attention["encoder"].scores[11, 11, 20], atol=0.2501)
