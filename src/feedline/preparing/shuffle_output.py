"""Where a shuffle's lines go: to a stream, or to shards that lie end to end in the one order."""

import os
import stat
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from feedline.jobs.job import Job
from feedline.jobs.publishing import publish
from feedline.storage import local


class LineCounts(NamedTuple):
    lines: int
    blank_lines: int


@dataclass(frozen=True)
class ShuffleOutput:
    job: Job
    header: bytes  # on top of the stream, or of each shard
    stream: BinaryIO | None
    targets: list[str]  # of the shards, if there is no stream

    @property
    def staged(self) -> list[str]:
        """Where the shards are built."""
        return [os.path.join(self.job.folder, str(shard)) for shard in range(len(self.targets))]

    def lines_before(self, lines: int) -> list[int]:
        """For each shard, and then for the end of the last."""
        shards = len(self.targets)
        return [lines * shard // shards for shard in range(shards + 1)]

    def create_shards(self, text_bytes: list[int]) -> None:
        sizes = [len(self.header) + size for size in text_bytes]
        self.job.create_files("write", dict(zip(self.staged, sizes, strict=True)))

    def publish_shards(self) -> None:
        self.job.executor.on_rank_zero(self._complete_shards)
        publish(self.job, list(zip(self.staged, self.targets, strict=True)))

    def _complete_shards(self) -> None:
        for path, target in zip(self.staged, self.targets, strict=True):
            if self.header:
                with local.writing(path) as descriptor:
                    local.write_at(descriptor, 0, self.header)
            if os.path.isfile(target):  # a private file that is shuffled in place stays private
                os.chmod(path, os.stat(target).st_mode & 0o777 | stat.S_IRUSR | stat.S_IWUSR)
