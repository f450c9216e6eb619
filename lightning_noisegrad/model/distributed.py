"""Collective operations on Python objects that propagate exceptions to all ranks."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import distributed

_Request = tuple[Any, list[Any]]  # a value to send, and the list that receives every rank's


@dataclass(frozen=True)
class _Outcome:
    """What one rank sends: its values, or else the error of its `propagate_errors` block at `depth`."""

    values: list[Any]
    error: Exception | None
    depth: int


class _EnclosingBlockError(BaseException):
    """Carries another rank's error out of the inner blocks, past their `except Exception` handlers."""

    def __init__(self, error: Exception, depth: int) -> None:
        self.error = error
        self.depth = depth


class Collective:
    """Object collectives that also gather exceptions, so that an error on one rank is raised on all ranks.

    Every operation is the same `all_gather_object` call. A rank that has raised can therefore complete
    whichever operation the others are waiting in, and there is no deadlock. Call the operations only inside
    `propagate_errors`. With `world_size=1` no process group is needed.
    """

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank = rank
        self.world_size = world_size
        self._depth = 0  # the number of open `propagate_errors` blocks
        self._propagated_error: Exception | None = None  # the latest error that all ranks have received
        self._deferred: list[_Request] = []

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on any rank, at any point.

        Ranks that are inside a nested block at that time leave it too, whatever errors it handles.
        """
        self._depth += 1
        try:
            try:
                yield
            except Exception as error:
                if error is not self._propagated_error:
                    self._exchange_outcomes(None, error)
                raise
            else:
                self._exchange_outcomes(None)
        except _EnclosingBlockError as carrier:
            if carrier.depth < self._depth:
                raise
            raise carrier.error from None
        finally:
            self._depth -= 1

    def defer_call[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Call `function` now, and send its error or the values that it defers with the next operation.

        The returned function gives this rank's result, or raises on all ranks if the call has raised on any.
        So several calls that fail separately share one operation. If `function` itself waits for an
        operation, it must do so inside its own `propagate_errors`.
        """
        results: list[T] = []
        local_error = None
        earlier_requests = self._deferred
        self._deferred = []
        try:
            results.append(function())
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # so that later calls have the memory of its tensors
            local_error = error
        requests = self._deferred
        self._deferred = earlier_requests
        get_outcomes = self.defer_all_gather(self._build_outcome(requests, local_error))

        @cache
        def get_result() -> T:
            self._deliver_outcomes(get_outcomes(), requests, local_error)
            return results[0]

        return get_result

    def send_deferred(self) -> None:
        """Send the deferred values now."""
        self._exchange_outcomes(None)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        return self._exchange_outcomes(value)

    def defer_all_gather[T](self, value: T) -> Callable[[], list[T]]:
        """Send `value` with the next operation, and return a function that gives every rank's `value`.

        That function runs an operation itself if there has been none. An error discards `value`, so call it
        inside the same `propagate_errors` block.
        """
        values: list[T] = []
        self._deferred.append((value, values))

        def get_values() -> list[T]:
            if not values:
                self._exchange_outcomes(None)
            return values

        return get_values

    def split_across_ranks[T](self, function: Callable[[slice], T], item_count: int) -> list[T]:
        """Call `function` on this rank's slice of `item_count` items, and return all ranks' results in order.

        A rank whose slice is empty does not call `function` and contributes no result.
        """
        return self.defer_split_across_ranks(function, item_count)()

    def defer_split_across_ranks[T](
        self, function: Callable[[slice], T], item_count: int
    ) -> Callable[[], list[T]]:
        """Compute this rank's part of `split_across_ranks` now, and gather it as `defer_all_gather` does."""
        start = item_count * self.rank // self.world_size
        stop = item_count * (self.rank + 1) // self.world_size
        local_results = [function(slice(start, stop))] if stop > start else []
        get_results = self.defer_all_gather(local_results)
        return lambda: [result for results in get_results() for result in results]

    def broadcast_from_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank."""
        return self.defer_broadcast(function)()

    def defer_broadcast[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Call `function` on rank 0 now, and broadcast its result as `defer_all_gather` sends a value."""
        get_results = self.defer_all_gather([function()] if self.rank == 0 else [])
        return lambda: get_results()[0][0]

    def _exchange_outcomes[T](self, value: T, local_error: Exception | None = None) -> list[T]:
        """Gather every rank's deferred values and `value`, or its error. Return each rank's `value`."""
        values: list[T] = []
        requests = [*self._deferred, (value, values)]
        self._deferred = []
        if local_error is not None and self.world_size == 1:
            return values
        outcomes = self._gather_objects(self._build_outcome(requests, local_error))
        error_depth = min((each.depth for each in outcomes if each.error is not None), default=self._depth)
        try:
            # Only the errors of the outermost failed block count.
            relevant = [replace(each, error=None) if each.depth > error_depth else each for each in outcomes]
            self._deliver_outcomes(relevant, requests, local_error)
        except Exception as error:
            self._propagated_error = error
            if error_depth < self._depth:
                raise _EnclosingBlockError(error, error_depth) from None
            raise
        return values

    def _build_outcome(self, requests: Sequence[_Request], error: Exception | None) -> _Outcome:
        if error is None:
            return _Outcome([sent for sent, _ in requests], None, self._depth)
        return _Outcome([], _to_picklable_error(error), self._depth)

    def _deliver_outcomes(
        self, outcomes: Sequence[_Outcome], requests: Sequence[_Request], local_error: Exception | None
    ) -> None:
        """Raise the lowest rank's error, or else give each of `requests` the values of all ranks."""
        for rank, outcome in enumerate(outcomes):
            if outcome.error is not None:
                if rank == self.rank and local_error is not None:
                    raise local_error  # the original has the traceback
                raise outcome.error
        for index, (_, received) in enumerate(requests):
            received.extend(outcome.values[index] for outcome in outcomes)

    def _gather_objects(self, value: Any) -> list[Any]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with torch.inference_mode(False):
            distributed.all_gather_object(values, value)
        return values


def _to_picklable_error(error: Exception) -> Exception:
    """Return a pickled and restored copy of `error`, or a RuntimeError with its text if that fails."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
