"""The page of `jaxbart trace --html`, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from jaxbart import JaxbartError
from tests.support import FAMILIES, family

TEXT = "</script><img src=x onerror=alert(1)> TRACE_DATA"
TARGET = "<b>&amp;"
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def test_the_table_has_tokens_shapes_and_steps_and_no_file_is_overwritten(invoke, tmp_path):
    arguments = ["trace", "Tide", "--target=mill", f"--model={FAMILIES / 'bart'}"]
    lines = [line.split() for line in invoke(*arguments).splitlines()]
    trace = family("bart").trace("Tide", "mill")
    assert ["encoder", "tokens:", *trace.tokens["encoder"]] in lines
    assert ["cross", "attention", *str(list(trace.attention["cross"].shape)).split()] in lines
    assert ["1", "<s>", f"{trace.steps[0].probability:.3f}", trace.steps[0].candidates[0][0]] in [
        x[:4] for x in lines
    ]
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(JaxbartError, match="is not a trace"):
        invoke(*arguments, "--html", tmp_path / "mine.html")


@pytest.mark.skipif(
    not (BROWSER or os.environ.get("CI")), reason="needs Chromium or Chrome on PATH"
)
def test_the_page_shows_each_heads_weights_and_text_stays_text(invoke, tmp_path):
    invoke(
        "trace",
        TEXT,
        f"--target={TARGET}",
        f"--model={FAMILIES / 'bart'}",
        "--html",
        tmp_path / "a.html",
    )
    trace, events = family("bart").trace(TEXT, TARGET), []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        for kind in ("pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto((tmp_path / "a.html").as_uri())
        assert (page.text_content("#text"), page.text_content("#output")) == (TEXT, TARGET)
        assert page.locator("img, b").count() == 0
        assert page.locator("#kind option").all_text_contents() == ["encoder", "causal", "cross"]

        page.select_option("#kind", "cross")
        page.click("canvas[title='layer 1, head 1']")
        weights = trace.attention["cross"][1, 1, 3]
        key = int(weights.argmax())
        page.hover("#map", position={"x": 106 + 12 * key, "y": 106 + 12 * 3})
        names, shown = page.text_content("#reading").rsplit(": ", 1)
        assert names == f"{trace.tokens['decoder'][3]} → {trace.tokens['encoder'][key]}"
        assert float(shown) == pytest.approx(weights[key], abs=0.01)
    assert events == [(tmp_path / "a.html").as_uri()]
