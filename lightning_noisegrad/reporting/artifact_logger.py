"""Logging images, histograms and text. A failure warns, and skips only the artifact that failed."""

import textwrap
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from PIL import Image
from torch import Tensor

from lightning_noisegrad.errors import FailureLog
from lightning_noisegrad.reporting.image_loggers import ImageLogger
from lightning_noisegrad.reporting.log_keys import add_key_prefix

ImageRenderer = Callable[[], Image.Image]

_HISTOGRAM_BIN_COUNT = 40
_MAX_HISTOGRAM_VALUE = 1e12  # `add_histogram` raises on huge values.


class ArtifactLogger:
    """Logs artifacts at `step`. Images are rendered and sent in a background thread, while training goes on.

    Args:
        prefix: The text before every key, or "".
        failures: It turns the error of an artifact into a warning.
        summary_writers: TensorBoard's writers, which get the histograms, texts and chart layouts.
        image_loggers: The functions that get the images.
    """

    def __init__(
        self, prefix: str, failures: FailureLog, summary_writers: list, image_loggers: list[ImageLogger]
    ) -> None:
        self.prefix = prefix
        self.failures = failures
        self.step = 0
        self.image_loggers = image_loggers
        self._summary_writers = summary_writers
        self._has_logged_layout = False
        self._executors: list[ThreadPoolExecutor] = []
        self._pending_jobs: list[Future] = []

    def log_images(self, renderers: Mapping[str, ImageRenderer]) -> None:
        """Queue the rendering of each image, and its delivery to every image logger under its name.

        The thread ends after the last image. It gets its own OpenMP workers, and while they exist there are
        more workers than cores, so training's workers sleep between operations, which slows each step.
        """
        executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="lightning_noisegrad")
        if self._executors:
            executor.submit(self._executors[-1].shutdown)  # waits for the earlier images
        self._executors.append(executor)
        for name, render_image in renderers.items():
            key = add_key_prefix(self.prefix, name)
            image_future = executor.submit(render_image)
            for image_logger in self.image_loggers:
                job = executor.submit(_send_image, image_logger, key, image_future, self.step)
                self._pending_jobs.append(job)
        executor.shutdown(wait=False)

    def wait_for_images(self) -> None:
        """Block until all queued images are sent, and warn of their failures in the caller's thread."""
        for executor in self._executors:
            executor.shutdown()
        jobs = self._pending_jobs
        self._executors = []
        self._pending_jobs = []
        for job in jobs:
            with self.failures.warn_and_continue("an image"):
                job.result()

    def cancel_pending(self) -> None:
        """Drop the images that have not been sent yet."""
        for executor in self._executors:
            executor.shutdown(wait=False, cancel_futures=True)
        self._executors = []
        self._pending_jobs = []

    def log_histogram(self, name: str, values: Tensor) -> None:
        """Log a histogram of the finite `values` to TensorBoard, if there are any."""
        values = values[values.isfinite()].clamp(-_MAX_HISTOGRAM_VALUE, _MAX_HISTOGRAM_VALUE)
        if len(values):
            key = add_key_prefix(self.prefix, name)
            self._call_writers("add_histogram", key, values, self.step, bins=_HISTOGRAM_BIN_COUNT)

    def log_text(self, name: str, text: str) -> None:
        """Log `text` to TensorBoard as a code block, so that none of it is read as Markdown."""
        code_block = textwrap.indent(text, "    ")
        self._call_writers("add_text", add_key_prefix(self.prefix, name), code_block, self.step)

    def log_scalar_layout(self, layout: Mapping[str, Any]) -> None:
        """Send the `layout` of the Custom Scalars tab to TensorBoard, unless this logger already has."""
        if not self._has_logged_layout:
            self._has_logged_layout = True
            self._call_writers("add_custom_scalars", layout)

    def _call_writers(self, method_name: str, *args: Any, **kwargs: Any) -> None:
        for writer in self._summary_writers:
            with self.failures.warn_and_continue(f"TensorBoard's `{method_name}`"):
                getattr(writer, method_name)(*args, **kwargs)


def _send_image(image_logger: ImageLogger, key: str, image_future: Future, step: int) -> None:
    image_logger(key, image_future.result(), step)
