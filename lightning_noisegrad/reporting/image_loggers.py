"""Sending an image to TensorBoard, W&B, Comet, MLflow or a directory."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from shutil import disk_usage
from typing import Any

from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_noisegrad.data.file_io import write_file_atomically
from lightning_noisegrad.lightning_internals import is_instance_by_name
from lightning_noisegrad.reporting.log_keys import escape_characters, to_file_name
from lightning_noisegrad.torch_internals import add_summary

ImageLogger = Callable[[str, Image.Image, int], None]  # (key, image, step)

_MIN_FREE_DISK_BYTES = 2**28
_JPEG_QUALITY = 80
_PNG_COMPRESS_LEVEL = 3


def filter_loggers_by_class(loggers: Sequence[Any], class_name: str) -> list[Any]:
    """Return the instances of the class `class_name`. `isinstance` fails across Lightning's namespaces."""
    return [logger for logger in loggers if is_instance_by_name(logger, class_name)]


def list_image_loggers(loggers: Sequence[Any], log_directory: str | None = None) -> list[ImageLogger]:
    """Return a function for each of `loggers` that accepts images.

    If none does, the one function that is returned saves them under `pictures/` in the first logger's
    `log_dir`, or else in `log_directory`. Without either, the list is empty.
    """
    image_loggers: list[ImageLogger] = [
        partial(log_image, logger)
        for class_name, log_image in IMAGE_LOG_FUNCTIONS.items()
        for logger in filter_loggers_by_class(loggers, class_name)
    ]
    if image_loggers:
        return image_loggers
    directory = next((logger.log_dir for logger in loggers if logger.log_dir), log_directory)
    return [partial(_save_image_to_directory, directory)] if directory else []


def log_image_to_tensorboard(writer: Any, key: str, image: Image.Image, step: int) -> None:
    """Write `image` to the SummaryWriter `writer` in its own `format`, where `add_image` has only PNG."""
    _check_disk_space(writer.get_logdir())
    buffer = io.BytesIO()
    image.save(buffer, image.format or "PNG", quality=_JPEG_QUALITY, subsampling=0)
    encoded = Summary.Image(height=image.height, width=image.width, encoded_image_string=buffer.getvalue())
    add_summary(writer, Summary(value=[Summary.Value(tag=key, image=encoded)]), step)
    writer.flush()


def _save_image_to_directory(directory: str, key: str, image: Image.Image, step: int) -> None:
    _check_disk_space(directory)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=_PNG_COMPRESS_LEVEL)
    write_file_atomically(f"{directory}/pictures/{to_file_name(key)}-step={step}.png", buffer.getvalue())


def _check_disk_space(directory: str) -> None:
    """Raise `OSError` near the limit of the disk or of a file's size, where logging a scalar ends the run."""
    if not os.path.isdir(directory):
        return
    is_nearly_full = disk_usage(directory).free < _MIN_FREE_DISK_BYTES
    if sys.platform != "win32":
        import resource

        size_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        event_files = Path(directory).glob("events.*")
        is_nearly_full |= any(0 < size_limit < 2 * file.stat().st_size for file in event_files)
    if is_nearly_full:
        raise OSError(
            f"{directory} is nearly out of room. The remaining space is kept for scalars and checkpoints."
        )


def _log_image_to_mlflow(logger: Any, key: str, image: Image.Image, step: int) -> None:
    ascii_key = escape_characters(to_file_name(key))
    logger.experiment.log_image(logger.run_id, image, key=ascii_key, step=step, synchronous=True)


# By the class name of the logger. Each function takes (logger, key, image, step).
IMAGE_LOG_FUNCTIONS: dict[str, Callable[[Any, str, Image.Image, int], None]] = {
    "TensorBoardLogger": lambda logger, *arguments: log_image_to_tensorboard(logger.experiment, *arguments),
    "WandbLogger": lambda logger, key, image, step: logger.log_image(key, [image], step=step),
    "CometLogger": lambda logger, key, image, step: logger.experiment.log_image(image, name=key, step=step),
    "MLFlowLogger": _log_image_to_mlflow,
}
