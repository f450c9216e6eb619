"""Console messages and progress counters that leave Lightning's progress bar intact."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm.auto import tqdm

PROGRESS_DELAY_SECONDS = 2  # how long a job runs before its progress is shown


def print_message(text: str) -> None:
    """Print `text` to stdout, above any progress bars.

    Characters that stdout cannot encode are backslash-escaped. If stdout is closed or broken, nothing is
    printed and nothing is raised.
    """
    stream = sys.stdout
    if stream is None:  # under pythonw
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError, LookupError):
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


@contextmanager
def show_input_counter(description: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds its argument to a count of inputs, shown after `PROGRESS_DELAY_SECONDS`."""
    with tqdm(
        desc=description, unit=" inputs", leave=False, delay=PROGRESS_DELAY_SECONDS, file=sys.stdout
    ) as bar:
        yield bar.update


@contextmanager
def show_progress(progress_bar: Any, description: str) -> Iterator[Callable[[int], object]]:
    """Like `show_input_counter`, in the style of a Trainer's `progress_bar` callback, which may be None."""
    rich_progress = getattr(progress_bar, "progress", None)
    if progress_bar is None or not getattr(progress_bar, "is_enabled", True):
        yield lambda input_count: None
    elif rich_progress:
        with _show_rich_counter(rich_progress, description) as add_inputs:
            yield add_inputs
    else:
        with show_input_counter(description) as add_inputs:
            yield add_inputs


@contextmanager
def _show_rich_counter(progress: Any, description: str) -> Iterator[Callable[[int], object]]:
    # Each description has one task, which is hidden and never removed: Lightning finds its tasks by index.
    task_id = next((task.id for task in progress.tasks if task.description == description), None)
    if task_id is None:
        task_id = progress.add_task(description, total=float("inf"), visible=False)
    progress.update(task_id, completed=0)
    start_time = time.monotonic()

    def add_inputs(input_count: int) -> None:
        is_visible = time.monotonic() - start_time > PROGRESS_DELAY_SECONDS
        progress.update(task_id, advance=input_count, visible=is_visible, refresh=False)

    try:
        yield add_inputs
    finally:
        progress.update(task_id, visible=False)
