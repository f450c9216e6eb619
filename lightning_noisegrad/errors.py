"""The package's exceptions and warnings, and the helpers that raise or report them."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_LOGGER = logging.getLogger("lightning_noisegrad")


class SetupError(ValueError):
    """The model, data or options are incompatible. The message names the cause and the remedy."""


class UnsupportedError(SetupError):
    """A feature does not support this model. If the feature is only enabled by default, it is disabled."""


class UnreadableError(SetupError):
    """One file or sample cannot be read. `scan` records the error in that input's row and continues."""


class ExhaustedLoaderError(SetupError):
    """The validation loader is a stream that has been read to its end, and does not start again."""


class UndefinedError(ValueError):
    """A result is undefined for these weights: a score is NaN, or no noise level reaches the target drop."""


class NonFiniteError(UndefinedError):
    """Scores, logits or attributions are NaN or infinite."""


class AtChanceError(UndefinedError):
    """The model's metric is at chance level, which is expected early in training."""


class NoiseGradWarning(UserWarning):
    """An evaluation was skipped, or its data is probably preprocessed incorrectly."""


def require(condition: object, message: str) -> None:
    """Raise `SetupError(message)` unless `condition` is truthy."""
    if not condition:
        raise SetupError(message)


def require_positive(**counts: int) -> None:
    """Raise a `SetupError` that names the first keyword argument that is not a positive integer."""
    for name, count in counts.items():
        require(isinstance(count, int) and count > 0, f"`{name}` must be a positive integer, not {count!r}.")


def check_no_nan(name: str, scores: Tensor) -> Tensor:
    """Return `scores`, or raise a `NonFiniteError` that names the score `name` if any value is NaN."""
    if scores.isnan().any():
        raise NonFiniteError(
            f"{int(scores.isnan().sum())} of {len(scores)} {name} scores are NaN. "
            "Look for NaN or infinite values in the weights and the inputs."
        )
    return scores


def describe_error(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def log_fallback(description: str, cause: object) -> None:
    """Log a fallback and the first line of its `cause` at INFO level.

    Use this instead of a warning when the fallback gives the same result and is not much slower.
    """
    _LOGGER.info("%s, because: %s", description, str(cause).partition("\n")[0])


def check_format_version(state: dict, current_version: int, description: str) -> None:
    """Raise a `SetupError` if `state["format"]` exceeds `current_version`. `description` names the state."""
    require(
        state["format"] <= current_version,
        f"{description} was saved in format {state['format']}, and this release reads formats up to "
        f"{current_version}. Upgrade lightning_noisegrad.",
    )


class FailureLog:
    """Records non-fatal failures, and warns once for each kind. With `is_silent`, it never warns.

    `latest_errors` maps each operation whose most recent attempt failed to its error message.
    """

    def __init__(self, is_silent: bool = False) -> None:
        self.latest_errors: dict[str, str] = {}
        self._is_silent = is_silent
        self._warned_keys: set[object] = set()

    def warn_once(self, key: object, message: str) -> None:
        """Emit `message` as a `NoiseGradWarning`, unless a warning with this `key` was already emitted."""
        if not (self._is_silent or key in self._warned_keys):
            self._warned_keys.add(key)
            warnings.warn(message, NoiseGradWarning, stacklevel=2)

    @contextmanager
    def warn_and_continue(
        self, operation: str, epoch: int | None = None, only: type[Exception] = Exception
    ) -> Iterator[None]:
        """Suppress exceptions of type `only` in the block, record them, and warn once for each type.

        `operation` is the key in `latest_errors`, and follows "Skipped" in the warning, as in "the monitor".
        An `AtChanceError` is recorded without a warning.
        """
        self.latest_errors.pop(operation, None)
        try:
            yield
        except only as error:
            self.latest_errors[operation] = str(error)
            if isinstance(error, AtChanceError):
                return
            # NaN weights make every operation fail, so all operations share one warning for them.
            is_non_finite = isinstance(error, NonFiniteError)
            scope = "" if is_non_finite else operation
            public_type = UndefinedError if is_non_finite else type(error)
            epoch_suffix = "" if epoch is None else f" at epoch {epoch}"
            self.warn_once(
                (type(error), scope),
                f"Skipped {operation}{epoch_suffix}; the run continues, and further failures of this type "
                f"are skipped silently. {public_type.__name__}: {error}",
            )
