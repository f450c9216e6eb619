"""The HTML report in headless Chromium: at desktop width, at phone width, and as a PDF."""

import os
import shutil
from pathlib import Path

import pytest

from tests.helpers.example_scripts import run_example
from tests.helpers.photo_run import INJECTION_TEXT, fit_on_photos

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("run_name", ["photographs", "text", "table", "segmentation"])
def test_report_fits_viewport_without_requests_or_scripts(run_name, monkeypatch):
    from playwright.sync_api import sync_playwright

    if run_name == "photographs":
        fit_on_photos()
    else:
        run_example(f"{run_name}.py", monkeypatch)
    report_url = Path("lightning_logs/version_0/report.html").resolve().as_uri()
    screenshot_directory = Path(os.environ.get("SCREENSHOTS", "."))
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        for width in (1100, 375):
            page = browser.new_page(viewport={"width": width, "height": 800})
            events = []
            page.on("request", lambda request, events=events: events.append(request.url))
            page.on("dialog", events.append)
            page.goto(report_url)
            page.screenshot(path=screenshot_directory / f"{run_name}-{width}.png", full_page=True)
            assert [event for event in events if not event.startswith("data:")] == [report_url]
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert (INJECTION_TEXT in page.inner_text("body")) == (run_name == "photographs")
        assert page.pdf().startswith(b"%PDF")
