"""`Collective` on two threads, with an in-memory `all_gather_object`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest import mock

from lightning_noisegrad.model.distributed import Collective

WORLD_SIZE = 2
TIMEOUT_SECONDS = 20


def run_ranks(function):
    """Return `function(collective)` of each rank, and the number of collectives that they ran."""
    barrier = threading.Barrier(WORLD_SIZE, timeout=TIMEOUT_SECONDS)
    sent_values = [None] * WORLD_SIZE
    thread_state = threading.local()

    def gather_objects(outputs, value):
        sent_values[thread_state.rank] = value
        barrier.wait()
        outputs[:] = sent_values
        barrier.wait()
        thread_state.call_count += 1

    def run_rank(rank):
        thread_state.rank = rank
        thread_state.call_count = 0
        return function(Collective(rank, WORLD_SIZE)), thread_state.call_count

    with mock.patch("torch.distributed.all_gather_object", gather_objects), ThreadPoolExecutor() as pool:
        results, call_counts = zip(*pool.map(run_rank, range(WORLD_SIZE)), strict=True)
    assert len(set(call_counts)) == 1
    return list(results), call_counts[0]


def test_deferred_values_share_one_collective():
    def gather_values(collective):
        get_ranks = collective.defer_all_gather(collective.rank)
        get_shards = collective.defer_split_across_ranks(lambda rows: "abcde"[rows], 5)
        return collective.all_gather(10 + collective.rank), get_ranks(), get_shards()

    assert run_ranks(gather_values) == ([([10, 11], [0, 1], ["ab", "cde"])] * 2, 1)


def test_error_discards_deferred_values_on_all_ranks():
    def fail_then_gather(collective):
        message = None
        try:
            with collective.propagate_errors():
                collective.defer_all_gather("first")
                if collective.rank == 1:
                    raise ValueError("rank 1 failed")
                collective.defer_all_gather("second")()
        except ValueError as error:
            message = str(error)
        return message, collective.defer_all_gather(collective.rank)()

    assert run_ranks(fail_then_gather) == ([("rank 1 failed", [0, 1])] * 2, 2)


def get_result_or_message(get_result):
    try:
        return get_result()
    except ValueError as error:
        return str(error)


def test_deferred_calls_fail_separately_in_one_collective():
    def run_calls(collective):
        def fail_after_one_value():
            collective.defer_all_gather("first")
            if collective.rank == 1:
                raise ValueError("rank 1 failed")
            return collective.defer_all_gather("second")

        get_failed = collective.defer_call(fail_after_one_value)
        get_succeeded = collective.defer_call(lambda: collective.defer_all_gather(collective.rank))
        return get_result_or_message(get_failed), get_succeeded()()

    assert run_ranks(run_calls) == ([("rank 1 failed", [0, 1])] * 2, 1)


def test_error_outside_a_nested_block_is_not_handled_as_that_blocks():
    def fail_before_nested_block(collective):
        with collective.propagate_errors():
            if collective.rank == 1:
                raise ValueError("rank 1 failed")
            with suppress(ValueError), collective.propagate_errors():
                collective.all_gather("never delivered")
            collective.all_gather("rank 1 has left")

    def run_rank(collective):
        message = get_result_or_message(partial(fail_before_nested_block, collective))
        return message, collective.all_gather(collective.rank)

    assert run_ranks(run_rank) == ([("rank 1 failed", [0, 1])] * 2, 2)
