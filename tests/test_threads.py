"""Nobody is left waiting for a pool that was closed."""

import contextlib
import threading
import time
from concurrent.futures import CancelledError

import pytest

from feedline.threads import Prefetcher, ThreadPool, map_ahead, map_all, pause


def test_closing_lets_a_running_call_end_and_cancels_all_others():
    pool, begun, go = ThreadPool(1), threading.Event(), threading.Event()
    running = pool.submit(lambda: begun.set() or go.wait())
    waiting = pool.submit(int)
    begun.wait()
    pool.close()
    go.set()
    assert running.result(timeout=10)
    with pytest.raises(CancelledError):
        waiting.result(timeout=10)
    with pytest.raises(CancelledError):
        pool.submit(int).result(timeout=2)


def retry_for_ever(begun):
    begun.set()
    while True:
        pause(3600)


def test_closing_ends_the_pauses_of_threads_that_its_threads_started():
    begun = threading.Event()
    with ThreadPool(1) as pool:
        outer = pool.submit(map_all, retry_for_ever, [begun] * 3, 2)
        begun.wait()
    with pytest.raises(CancelledError):
        outer.result(timeout=10)


def test_closing_a_prefetcher_ends_its_pause():
    begun = threading.Event()
    prefetcher = Prefetcher(map(retry_for_ever, [begun]), 2)
    begun.wait()
    prefetcher.close()
    with pytest.raises(CancelledError):
        prefetcher.take()


def test_no_write_is_under_way_when_the_error_of_another_comes_out():
    begun, written = threading.Event(), []

    def write(number):
        if number == 0:
            begun.wait()
            raise OSError("refused")
        begun.set()
        with contextlib.suppress(CancelledError):
            pause(3600)
        time.sleep(0.05)
        written.append(number)

    with pytest.raises(OSError, match="refused"):
        map_all(write, range(2), 2, writes=True)
    assert written == [1]


def test_results_keep_their_order():
    def late_if_even(number):
        time.sleep(0.002 * (number % 2 == 0))
        return number

    assert map_all(late_if_even, range(20), 4) == list(range(20))
    assert list(map_ahead(late_if_even, range(20), 4)) == list(range(20))
