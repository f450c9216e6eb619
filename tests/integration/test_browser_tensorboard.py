"""TensorBoard on the demo's logs, in headless Chromium. Set SCREENSHOTS to a directory to save each tab."""

import os
import re
import shutil
from pathlib import Path

import pytest
from tensorboard import program

from lightning_noisegrad.demo.__main__ import run_demo

pytestmark = pytest.mark.browser

EXPECTED_TEXT_BY_TAB = {
    "timeseries": "detection/overview",
    "scalars": "entropy/auc",
    "custom_scalars": "Fisher AUC, detector AUC and accuracy",
    "images": "detection/overview",
    "distributions": "fisher_scores/unusual",
    "histograms": "fisher_scores/usual",
    "text": "Stopped early",
}


def test_every_tensorboard_tab_shows_demo_run():
    from playwright.sync_api import expect, sync_playwright

    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium_path, "Install Chromium and put it on the PATH."
    epoch_count = len(run_demo(seed=0, log_dir="logs", early_stop=True).monitor.history)
    tensorboard = program.TensorBoard()
    tensorboard.configure(
        logdir="logs", host="127.0.0.1", port=0, load_fast="false", samples_per_plugin={"images": 100}
    )
    url = tensorboard.launch()
    screenshot_directory = Path(os.environ.get("SCREENSHOTS", "."))
    with sync_playwright() as playwright:
        for tab, expected_text in EXPECTED_TEXT_BY_TAB.items():
            with playwright.chromium.launch(executable_path=chromium_path) as browser:
                page = browser.new_page(viewport={"width": 1400, "height": 900})
                page.goto(f"{url}#{tab}")
                element = page.get_by_text(re.compile(expected_text)).locator("visible=true").first
                expect(element).to_be_visible(timeout=60_000)
                page.wait_for_timeout(2500)  # the charts fade in
                page.screenshot(path=screenshot_directory / f"{tab}.png")
                if tab == "images":
                    slider = page.locator("paper-slider#steps").first
                    expect(slider).to_have_attribute("aria-valuemax", str(epoch_count - 1))
