"""Nobody is left waiting for a pool that was closed."""

import threading
from concurrent.futures import CancelledError

import pytest

from feedline.threads import ThreadPool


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
