"""A lock has one holder among all threads and processes, and ends with its process."""

import fcntl
import os
import subprocess
import sys
import time

import pytest

from feedline import storage
from feedline.storage import locks
from feedline.threads import map_all

HOLDER = """
import os, sys
from feedline import storage
lock = storage.try_lock(sys.argv[1])
if os.fork():
    sys.stdin.read()
else:
    lock.release(remove=True)
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_lock_ends_with_its_process_though_a_forked_child_lives_on(tmp_path):
    path = str(tmp_path / "new/lock")
    command = [sys.executable, "-c", HOLDER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert storage.try_lock(path) is None
        holder.kill()
        holder.wait()
        with storage.try_lock(path):
            assert locks.is_locked(path)
    assert not locks.is_locked(path)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is an flock")
def test_it_is_an_fcntl_lock_that_outlasts_a_reading_of_its_folder(tmp_path):
    with storage.try_lock(str(tmp_path / "lock")):
        assert [blob.read(0, 0) for blob in storage.list_blobs(str(tmp_path))] == [b""]
        with open(tmp_path / "lock", "ab") as file, pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_threads_take_turns_even_when_each_removes_the_file(tmp_path):
    counter = [0]

    def add_one(_):
        lock = locks.wait_for_lock(str(tmp_path / "lock"))
        seen = counter[0]
        time.sleep(0.001)
        counter[0] = seen + 1
        lock.release(remove=True)

    map_all(add_one, range(100), 8)
    assert counter == [100]
    assert os.listdir(tmp_path) == []
