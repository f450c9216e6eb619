"""Listing the image files of a directory."""

import os
from pathlib import Path

from PIL import Image

from lightning_noisegrad.data.image_discovery import list_image_files
from tests.helpers.image_formats import GRAY_PIXELS, IMAGE_WRITERS, write_gray_image


def test_listing_deduplicates_symlinks_and_reports_skipped_files(capsys):
    paths = [write_gray_image(filename) for filename in IMAGE_WRITERS]
    Image.fromarray(GRAY_PIXELS).save("new/modern.avif")
    Path("new/notes.txt").write_text("not an image")
    for link, target in (("latest", "."), ("up", "../new"), ("zz.png", "plain.png")):
        os.symlink(target, f"new/{link}")
    assert list_image_files("new") == sorted([*paths, Path("new/modern.avif")])
    expected_message = "Passed over 1 of 9 files in new, which Pillow does not open as images: 1 .txt."
    assert expected_message in capsys.readouterr().out
