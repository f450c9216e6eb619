"""Finding the image files under the paths that a user passes."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile, UnidentifiedImageError
from tqdm.auto import tqdm

from lightning_noisegrad.errors import require

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
_MAX_REPORTED_SUFFIXES = 5


def are_paths(source: Any) -> bool:
    """Return whether `source` is a path or a sequence of paths.

    Strings in a sequence count as texts, unless each has an image suffix or names an existing path.
    """
    if isinstance(source, str | os.PathLike):
        return True
    return isinstance(source, Sequence) and len(source) > 0 and all(map(_is_path, source))


def list_image_files(source: Any) -> list[Path]:
    """Return the files of a path or a sequence of paths, with each directory replaced by its sorted images.

    Directories are searched recursively. Hidden files are skipped, and a file that several symbolic links in
    a directory lead to is listed once.
    """
    paths = [source] if isinstance(source, str | os.PathLike) else source
    files: list[Path] = []
    for raw_path in paths:
        path = Path(raw_path).expanduser()
        files += sorted(_find_images_in_directory(path)) if os.path.isdir(path) else [path]
    return files


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix, so that a corrupt image counts, or Pillow can open it."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path) as image:
            return not isinstance(image, ImageFile.StubImageFile)
    except UnidentifiedImageError, PermissionError:
        return False


def describe_non_image_file(path: Path) -> str:
    """Return the error for a file for which `is_image_file` is false."""
    return (
        f"The file {str(path)!r} holds no image that Pillow can open. Load other files yourself: a table "
        "with `pandas.read_csv`, an array as a tensor, and texts as a list."
    )


def _find_images_in_directory(root: Path) -> list[Path]:
    """Return the images under `root`, and print how many other files were skipped."""
    visited_paths = {os.path.realpath(root)}

    def select_unvisited(directory: str, names: list[str]) -> list[str]:
        # In reverse order, the alphabetically first of several links to one target is the one that is kept.
        visible_names = sorted((name for name in names if not name.startswith(".")), reverse=True)
        names_by_real_path = {os.path.realpath(os.path.join(directory, name)): name for name in visible_names}
        unvisited = sorted(name for path, name in names_by_real_path.items() if path not in visited_paths)
        visited_paths.update(names_by_real_path)
        return unvisited

    images = []
    skipped_suffixes = Counter[str]()
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        subdirectory_names[:] = select_unvisited(directory, subdirectory_names)
        for name in select_unvisited(directory, file_names):
            path = Path(directory, name)
            if is_image_file(path):
                images.append(path)
            else:
                skipped_suffixes[path.suffix.lower() or "no suffix"] += 1

    most_common = skipped_suffixes.most_common(_MAX_REPORTED_SUFFIXES)
    summary = ", ".join(f"{count} {suffix}" for suffix, count in most_common)
    require(images, f"The folder {str(root)!r} has no images that Pillow opens ({summary or 'no files'}).")
    if skipped_suffixes:
        skipped_count = skipped_suffixes.total()
        tqdm.write(
            f"Passed over {skipped_count} of {skipped_count + len(images)} files in {root}, "
            f"which Pillow does not open as images: {summary}."
        )
    return images


def _is_path(item: Any) -> bool:
    if isinstance(item, os.PathLike):
        return True
    return isinstance(item, str) and (item.lower().endswith(_IMAGE_SUFFIXES) or os.path.exists(item))
