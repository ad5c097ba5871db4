"""The page in a real browser. HOOKRUN_BROWSER names one that is not on the PATH."""

import os
import shutil

import pytest

from hookrun.report.page import write_page
from hookrun.store import open_results

BROWSER = os.environ.get("HOOKRUN_BROWSER") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs chromium on the PATH, or HOOKRUN_BROWSER")
playwright = pytest.importorskip("playwright.sync_api")

DRAWN = "[...document.querySelectorAll('#gallery canvas')].map((canvas) => canvas.toDataURL()).join()"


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
    page.fill("#filter", "FUSED_attention")
    rows = page.locator("#rows tbody tr:visible").all_inner_texts()
    assert rows and all("fused_attention" in row for row in rows)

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
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_tokens_are_coloured_and_padding_is_left_out(visit, token_run):
    page = visit(token_run)
    with open_results(token_run) as results:
        lengths = results.samples["mask"][:].sum(1).tolist()
    shown = [sample.locator("span").all_inner_texts() for sample in page.locator(".tokens").all()]
    assert shown == [[f"</script>{position}" for position in range(length)] for length in lengths]
    assert len(set(page.locator(".tokens span").evaluate_all("(all) => all.map((s) => s.style.background)"))) > 2
