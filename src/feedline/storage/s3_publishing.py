"""Publishing an output's files on S3, where nothing can be renamed.

Jobs on different machines meet only in the bucket, so the one that publishes holds the object
`OUTPUT.lock`. It holds a random token, which is also kept in the job's staging folder. So the same
job, run again after a kill, knows the lock for its own and finishes the work.
"""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence

from feedline import storage
from feedline.errors import FeedlineError
from feedline.storage import s3
from feedline.storage.moves import Move, files_of
from feedline.threads import map_all

_UPLOAD_THREADS = 8


class S3Publisher:
    def __init__(self, output: str, token_file: str) -> None:
        self._output = output
        self._lock = output + ".lock"
        self._token_file = token_file

    def recover(self) -> None:
        """Nothing to do: the job runs again, and `publish` then goes over what it had begun."""

    def check_free(self, target: str, overwrite: bool) -> None:
        if not overwrite and storage.exists(target) and not self._holds_lock():
            raise FeedlineError(
                f"{target} already exists. To replace it, add --overwrite (in Python, "
                "overwrite=True)."
            )

    def publish(
        self, moves: Sequence[Move], overwrite: bool, uploaded: Mapping[str, Callable[[], None]]
    ) -> None:
        def publish_file(move: Move) -> None:
            staged, target = move
            if staged in uploaded:
                uploaded[staged]()
            else:
                storage.copy_file(staged, target)

        *earlier_files, last_file = files_of(moves)
        last_target = last_file[1]
        self.check_free(last_target, overwrite)
        if not self._holds_lock():
            self._take_lock(last_target, overwrite)
        if earlier_files:
            storage.remove(last_target)
        for staged, target in moves:
            if not os.path.isfile(staged):
                storage.remove_folder(target)
        map_all(publish_file, earlier_files, _UPLOAD_THREADS, writes=True)
        publish_file(last_file)
        storage.remove(self._lock)

    def _holds_lock(self) -> bool:
        """Whether the lock on S3 has this job's token. Only then is what lies there ours."""
        if not os.path.exists(self._token_file):
            return False
        token = storage.read_bytes(self._token_file)
        found = storage.find_start(self._lock, len(token))
        return found is not None and found[1] == token

    def _take_lock(self, target: str, overwrite: bool) -> None:
        token = secrets.token_hex(16).encode()
        storage.write_bytes(self._token_file, token)
        if not storage.exists(self._lock):  # some servers ignore the condition of the PUT
            s3.put_if_absent(self._lock, token)
        if not self._holds_lock():
            os.unlink(self._token_file)
            raise FeedlineError(
                f"Another job is publishing {self._output}. If that job has died, remove "
                f"{self._lock}."
            )
        if not overwrite and storage.exists(target):  # another job won by a moment
            os.unlink(self._token_file)
            storage.remove(self._lock)
            self.check_free(target, overwrite)
