"""The page in a real browser. HOOKRUN_BROWSER names one that is not on the PATH."""

import os
import shutil

import numpy as np
import pytest
from report_helpers import GRID, edit_sweep, layer_file, previews, scored_maps
from store_helpers import chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.records import Column, Key
from hookrun.report.page import write_page
from hookrun.store import open_results

BROWSER = os.environ.get("HOOKRUN_BROWSER") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs chromium on the PATH, or HOOKRUN_BROWSER")
playwright = pytest.importorskip("playwright.sync_api")

DRAWN = "[...document.querySelectorAll('#gallery canvas')].map((canvas) => canvas.toDataURL()).join()"
PIXELS = """(canvas) => [...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]"""
PHONE = {"width": 360, "height": 700}
MAGENTA, BLUE, RED, TURBO_TOP = [255, 0, 255, 255], [5, 48, 97, 255], [103, 0, 31, 255], [122, 4, 2, 255]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of a results file, and fails the test on any error, dialog or request."""
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page, path, faults = context.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: None if sent.url.startswith((path.as_uri(), "data:")) else faults.append(sent.url))

    def opened(results_file):
        with open_results(results_file) as results:
            write_page(results, path)
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert faults == []


def test_each_control_works(visit, picture_sweep):
    page = visit(picture_sweep)
    seen = set()
    for menu, value, figures in [
        ("method", "input_x_gradient", 3),
        ("method", "attention: class token", 3),
        ("layer", "blocks.0.attn", 3),
        ("head", "2", 3),
        ("run", "1", 3),
        ("compare", "heads", 12),
        ("compare", "runs", 6),
        ("compare", "layers", None),
        ("compare", "methods", None),
    ]:
        page.select_option(f"#{menu}", value)
        drawn = page.evaluate(DRAWN)
        assert drawn not in seen, (menu, value)
        seen.add(drawn)
        assert figures in (None, page.locator("#gallery figure").count())

    page.locator("#opacity").fill("0")
    assert page.locator("#gallery canvas").first.evaluate("(node) => getComputedStyle(node).opacity") == "0"

    fix = page.locator(".finding.skipped .copyable").first
    fix.locator("button").click()
    playwright.expect(fix.locator("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == fix.locator("code").inner_text() != ""

    page.click("#rows summary")
    page.fill("#filter", "FUSED_attention gradcam ")
    rows = page.locator("#rows tbody tr:visible").all_inner_texts()
    assert rows and all("fused_attention" in row and "gradcam" in row for row in rows)

    for link in page.locator("nav a").all():
        link.click()
        assert page.locator(":target").count() == 1
    page.locator("#provenance summary").first.click()
    assert "seed: 0" in page.inner_text("#provenance")


def test_names_stay_text_and_the_page_fits_a_phone(visit, picture_sweep):
    page = visit(picture_sweep)
    first = page.locator(".sample").first.inner_text()
    assert "<img src=x onerror=alert(1)>.jpg" in first and "label: <b>cat" in first
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [48] * 3
    page.set_viewport_size(PHONE)
    page.click("#rows summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    ends = page.locator("td").evaluate_all("(cells) => cells.map((cell) => cell.getBoundingClientRect().right)")
    assert len(ends) > 100 and max(ends) <= 360


def test_tokens_are_coloured_and_padding_is_left_out(visit, token_run):
    page = visit(token_run)
    with open_results(token_run) as results:
        lengths = results.samples["mask"][:].sum(1).tolist()
    shown = [sample.locator("span").all_inner_texts() for sample in page.locator(".tokens").all()]
    assert shown == [[f"</script>{position}" for position in range(length)] for length in lengths]
    assert len(set(page.locator(".tokens span").evaluate_all("(all) => all.map((s) => s.style.background)"))) > 2


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def pixels(page, number=0):
    return np.reshape(page.locator("#gallery canvas").nth(number).evaluate(PIXELS), (-1, 4)).tolist()


def test_back_brings_the_choices_and_their_maps(visit, picture_sweep):
    page = visit(picture_sweep)
    choices = {"run": "1", "method": "attention: class token", "layer": "blocks.0.attn", "head": "2"}
    for menu, value in choices.items():
        page.select_option(f"#{menu}", value)
    page.locator("#opacity").fill("20")
    page.click("#rows summary")
    page.fill("#filter", "skipped")
    page.click("nav a[href='#metrics']")
    before = page.evaluate(DRAWN), texts(page, "#rows tbody tr:visible")
    page.goto("about:blank")
    page.go_back()
    assert {menu: page.input_value(f"#{menu}") for menu in choices} == choices
    assert (page.evaluate(DRAWN), texts(page, "#rows tbody tr:visible")) == before
    assert texts(page, "figcaption")[0].startswith("run 1 · attention: class token · blocks.0.attn · head 1")
    assert (page.input_value("#opacity"), page.input_value("#filter")) == ("20", "skipped")
    assert page.locator("#gallery canvas").first.evaluate("(node) => getComputedStyle(node).opacity") == "0.2"

    for method in ("input_x_gradient", "attention: class token"):  # the first has neither that layer nor heads
        page.select_option("#method", method)
    assert page.evaluate(DRAWN) == before[0]
    page.select_option("#compare", "methods")
    methods = texts(page, "#method option")
    assert [text.removesuffix(". ").removesuffix(".") for text in texts(page, "#captions b")] == methods


def test_a_sweep_of_layers_has_a_layer_menu_and_whole_labels(visit, tmp_path):
    names = [f"{'encoder.' * 40}{number}" for number in range(3)]
    runs = [
        run_record(n, overrides=(f"layers={name}",), config=f"layers: [{name}]\n", layers={name: name}, kinds=("cam",))
        for n, name in enumerate(names)
    ]
    columns = {Key(name, 0, "cam"): Column(np.eye(4)[n].reshape(1, 2, 2), GRID) for n, name in enumerate(names)}
    page = visit(write_file(tmp_path / "a.h5", pass_record(1, runs), [chunk([0], columns | previews(1))]))
    page.select_option("#layer", names[1])
    assert (page.input_value("#run"), page.inner_text("#shown")) == ("1", f"Run 1: layers={names[1]}")
    assert pixels(page).index(TURBO_TOP) == 1
    page.select_option("#run", "0")
    assert (page.input_value("#layer"), pixels(page).index(TURBO_TOP)) == (names[0], 0)
    page.select_option("#compare", "layers")
    assert [pixels(page, number).index(TURBO_TOP) for number in range(3)] == [0, 1, 2]
    assert texts(page, "figcaption b") == names
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_signed_flat_clipped_broken_and_absent_maps(visit, tmp_path):
    spiked = np.linspace(0, 1, 4900).reshape(70, 70)
    spiked[0, 0] = 500
    maps = {
        "signed": [[[-2, 0], [2, np.inf]], [[np.nan] * 2] * 2],
        "flat": [[[5.656825, 5.656831]] * 2, [[5.656825, np.nan]] * 2],
        "spiked": [spiked, spiked],
    }
    columns = {Key("conv", 0, name): Column(np.array(values, np.float32), GRID) for name, values in maps.items()}
    page = visit(layer_file(tmp_path / "a.h5", columns | previews(2), chunk([2], previews(1)), samples=3))
    page.select_option("#method", "signed")
    low, zero, high, infinite = pixels(page)
    assert (low, high, infinite, pixels(page, 1)) == (BLUE, RED, MAGENTA, [MAGENTA] * 4) and min(zero) > 240
    lost = "; magenta is not finite"
    assert texts(page, ".range") == [
        f"-2 to 2{lost}",
        f"no finite value{lost}",
        "the layer did not run for this sample",
    ]
    page.select_option("#method", "flat")
    assert texts(page, ".range")[0] == "5.657 everywhere, to within 6e-06"
    assert page.locator("#gallery canvas").count() == 1 and [alpha for *_, alpha in pixels(page)] == [0, 255] * 2
    page.select_option("#method", "spiked")
    assert texts(page, ".range")[0] == "colours 0.000204 to 0.99, clipped; values 0.000204 to 500"


def test_metrics_say_which_map_is_more_faithful(visit, tmp_path):
    page = visit(scored_maps(tmp_path / "a.h5"))
    ranking, apart = texts(page, ".verdict")
    assert "gradcam at conv is more faithful than layercam at conv (by 0.300 ± 0.006)" in ranking
    assert "over hirescam at conv (0.0067 ± 0.0145) is within the noise of 3 samples" in ranking
    assert "resolution cannot be compared" in apart and "(7×7); integrated_gradients (32×32)" in apart
    rows = texts(page, "#metrics tbody tr")
    assert ["within noise" in row for row in rows] == [False, False, True, True]
    assert "1.45 ± 0.75" in rows[3]
    assert "misses by up to 2.94, and by up to 29% of that change" in page.inner_text("#metrics .finding")


def test_two_swept_keys_make_a_heat_map(visit, tmp_path):
    effects = {("h.0.attn", 2): 1.0, ("h.1.attn", 0): -1.0, ("h.1.attn", 1): np.nan}
    swept = {"edit.layer": ["h.0.attn", "h.1.attn"], "edit.head": range(3)}
    page = visit(edit_sweep(tmp_path / "a.h5", swept, lambda *keys: effects.get(keys, 0)))
    cells, white = page.locator("#effects rect").all(), "rgb(247,246,246)"
    cells.sort(key=lambda cell: (cell.bounding_box()["y"], cell.bounding_box()["x"]))
    fills = [cell.get_attribute("fill") for cell in cells]
    assert fills[2:5] == ["rgb(103,0,31)", "rgb(5,48,97)", "magenta"] and fills[0] == fills[5] == white
    assert texts(page, ".axis") == ["edit.layer (h.*.attn)", "edit.head"]
    cells[3].hover()
    assert page.inner_text(".chart output").endswith("h.1.attn edit.head=0: effect -1.00 ± 0.13, accuracy 75.0%")
    assert "estimate" not in page.inner_text("#effects")


def dots(page):
    boxes = [dot.bounding_box() for dot in page.locator(".chart circle").all()]
    places = np.array([(box["x"], -box["y"]) for box in boxes])
    return ((places - places.min(0)) / np.ptp(places, 0)).T.round(2).tolist()


def test_one_swept_key_makes_a_curve_and_an_estimate_says_so(visit, tmp_path):
    page = visit(edit_sweep(tmp_path / "a.h5", {"edit.scale": [4, 0, 1]}, lambda x: x * x / 4, estimate=True))
    assert dots(page) == [[0, 0.25, 1], [0, 0.06, 1]]
    assert page.locator("#effects .error").count() == 3
    assert "Each effect is an estimate" in page.inner_text("#effects .finding")


def test_the_lens_is_drawn_by_depth(visit, tmp_path):
    means = {"b.10": 4.0, "b.2": 0.0, "b.9": 8.0}
    columns = {Key(layer, 0, "lens"): np.array([mean - 1, mean + 1]) for layer, mean in means.items()}
    provenance = {"outline": {"depth": {"b.2": 0, "b.9": 1, "b.10": 2}}}
    page = visit(layer_file(tmp_path / "a.h5", columns, provenance=provenance))
    assert dots(page) == [[0, 0.5, 1], [0, 1, 0.5]]
    assert page.locator("#lens text.x").all_text_contents() == ["2", "9", "10"]


def test_a_character_of_several_tokens_is_shown_once(visit, tmp_path):
    columns = {
        Key("", 0, "saliency", "attributions"): Column(np.array([[0.0, 1.0, 0.5, 0.0]]), ("token",)),
        sample_key("tokens"): Column(np.array([["a", "猫", "", " b"]], object), ("token",)),
    }
    page = visit(layer_file(tmp_path / "a.h5", columns))
    assert texts(page, ".tokens span") == ["a", "猫", "b"]
    assert "gradient" in page.locator(".tokens span").nth(1).get_attribute("style")


def test_a_decoder_s_map_shows_the_decoder_s_tokens(visit, tmp_path):
    columns = {Key("decoder", 0, "cam"): Column(np.array([[0.0, 1.0]]), ("token",), attrs={"masks": ["decoder_mask"]})}
    for prefix, words in (("", ["the", "cat"]), ("decoder_", ["le", "chat"])):
        attrs = {"masks": [f"{prefix}mask"]}
        columns[sample_key(f"{prefix}tokens")] = Column(np.array([words], object), ("token",), attrs=attrs)
        columns[sample_key(f"{prefix}mask")] = Column(np.ones((1, 2), bool), ("token",), attrs=attrs)
    assert texts(visit(layer_file(tmp_path / "a.h5", columns)), ".tokens span") == ["le", "chat"]


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_chosen_positions_keep_their_own_tokens(visit, record, text_models, tmp_path, layout):
    (tmp_path / "texts.txt").write_text("vwxyz\npqr\n")
    hooks = ["forward", "attention"] if layout == "padded" else "forward"
    keys = {"layers": "transformer.h.0", "hook": hooks, "stats": "top", "layout": layout}
    model = {"_target_": "hookrun.models.from_hf.build", "name": text_models["gpt2"]}
    results = record(model, tmp_path / "texts.txt", positions="1::2", **keys)
    page = visit(results.path)
    if layout == "padded":
        page.select_option("#method", "attention: last chosen token")
        assert texts(page, ".tokens span:not(.unchosen)") == [*"vwxyzpqr"]
        page.select_option("#method", "activation size")
    assert texts(page, ".tokens span:not(.unchosen)") == [*"wyq"]
    assert texts(page, ".tokens .unchosen") == ([*"vxzpr"] if layout == "padded" else [])
    block = results["transformer.h.0"].activation
    peaks = [word[block.row(row)[:, 0].argmax()] for row, word in enumerate(["wy", "q"])]
    assert sorted(texts(page, "#top mark")) == sorted(peaks)


def test_dead_units_and_top_samples(visit, tmp_path):
    words = np.array([["The", " <b>cat", " sat"], ["A", "猫", ""]], object)
    values = np.array([[[1, 3, -1], [0, 0, 0], [0, 1.5, 0]], [[2, 0, 0], [0, -1, 0], [0, 0, 7]]])  # sample, unit, token
    fields = [
        np.full((2, 3), 3),
        values.mean(2),
        3 * values.var(2),
        (values > 0).sum(2),
        values.max(2),
        values.argmax(2),
    ]
    stats = Column(np.stack(fields, 1), attrs={"stats": ["active", "top"], "stats_top": 3})
    columns = {Key("mlp", 0, "stats"): stats, sample_key("tokens"): Column(words, ("token",))}
    path = layer_file(tmp_path / "a.h5", columns)
    page = visit(path)
    assert [text.strip() for text in texts(page, "#units td")] == ["mlp", "3", "1", "1"]
    page.select_option("#unit", "2")
    assert (texts(page, "#top mark"), texts(page, "#top b")) == (["猫", " <b>cat"], ["id-1", "id-0"])
    assert texts(page, "#top p")[1] == "The <b>cat sat"
    assert "7 at position 2" in page.inner_text("#top") and "active 33.3%" in page.inner_text("#unit-about")
