"""One manifest, with its rows read as NeMo reads them.

Only the numbers of the kept records stay in memory. A row is read when it is asked for.
"""

import math
import os
import re
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline import storage
from feedline.corpus.fields import list_names
from feedline.corpus.rows import open_rows, read_rows
from feedline.errors import FeedlineError

# The spellings of a row's media file, each with the field that gets its full path.
# The first that a row has is used.
_MEDIA_FIELDS = {
    "audio_filepath": "audio_filepath",
    "audio_filename": "audio_filepath",
    "video_filepath": "video_filepath",
    "video_filename": "video_filepath",
}
_TARRED_MANIFEST = re.compile(
    r"(/tarred_audio_manifest|/sharded_manifests/(.*/)?manifest_\d+)\.json$"
)

Row = dict[str, Any]


class DurationLimits(NamedTuple):
    """In seconds. A row at a limit is kept."""

    shortest: float
    longest: float


class ManifestFile:
    def __init__(self, path: str, audio_dir: str | None, limits: DurationLimits) -> None:
        self.path = path
        self.seconds = 0.0
        self.dropped_rows = 0
        self.dropped_seconds = 0.0
        self.skipped_within_limits = 0  # the dropped rows that only `_skipme` speaks against
        self.rows_without_duration = 0  # among the kept
        self._audio_dir = audio_dir or storage.parent(path)
        # Whether names without a slash are members of a tar archive. None until that is known.
        self._is_tarred: bool | None = None
        if audio_dir:
            self._is_tarred = False  # the archives were unpacked there
        elif _TARRED_MANIFEST.search(path):
            self._is_tarred = True
        self._records = open_rows(path)
        self._kept = array("q")
        for number, (line, row) in enumerate(read_rows(path)):  # on S3, not a request a row
            self._count(number, line, row, limits)

    def __len__(self) -> int:
        return len(self._kept)

    def row(self, index: int) -> Row:
        row: Row = self._records[self._kept[index]]
        field = next(field for field in _MEDIA_FIELDS if field in row)
        media = row[field]
        if isinstance(media, list):  # a file for each channel
            return row | {_MEDIA_FIELDS[field]: [self._full_path(name) for name in media]}
        return row | {_MEDIA_FIELDS[field]: self._full_path(media)}

    def _full_path(self, name: str) -> str:
        if "://" in name or (self._is_tarred and "/" not in name):
            return name
        return os.path.join(self._audio_dir, os.path.expanduser(name))

    def _count(self, number: int, line: int, row: Row, limits: DurationLimits) -> None:
        """Check a row, and keep or drop it."""
        is_skipped = _is_skipped(row)
        seconds = as_amount(row.get("duration"))
        if not is_skipped and (fault := _fault(row)):
            raise FeedlineError(f"{self.path}, line {line:,}: {fault}. Mend or remove the row.")
        fits = seconds is None or limits.shortest <= seconds <= limits.longest
        if is_skipped or not fits:
            self.dropped_rows += 1
            self.dropped_seconds += seconds or 0.0
            if fits:
                self.skipped_within_limits += 1
            return
        self._kept.append(number)
        self.seconds += seconds or 0.0
        if seconds is None:
            self.rows_without_duration += 1
        if self._is_tarred is None and "shard_id" in row:
            self._notice_tar_member(row.get("audio_filepath"))

    def _notice_tar_member(self, name: object) -> None:
        """For a tarred manifest under another name. Its first row speaks for all."""
        if isinstance(name, str) and "/" not in name:
            self._is_tarred = not storage.exists(storage.join(self._audio_dir, name))


def _is_skipped(row: Row) -> bool:
    custom = row.get("custom")
    return bool(row.get("_skipme") or (isinstance(custom, Mapping) and custom.get("_skipme")))


def _fault(row: Row) -> str | None:
    field = next((field for field in _MEDIA_FIELDS if field in row), "audio_filepath")
    for needed in (field, "duration"):
        if needed not in row:
            return f'no field "{needed}" (this row has: {list_names(row)})'
    names = row[field] if isinstance(row[field], list) else [row[field]]
    if not names or not all(isinstance(name, str) and name for name in names):
        return f"{field} is {row[field]!r:.80}, not a path or a list of paths"
    if row["duration"] is not None and as_amount(row["duration"]) is None:
        return f"duration is {row['duration']!r:.80}, not a number of seconds"
    return None


def as_amount(value: Any) -> float | None:
    """None for anything but a finite number, 0 or more. Manifests made from CSV quote theirs."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < math.inf and not isinstance(value, bool) else None
