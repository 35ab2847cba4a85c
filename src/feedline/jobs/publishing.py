"""Putting a job's finished files in place. For S3, all ranks first send the parts."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from feedline import storage
from feedline.jobs.job import Job
from feedline.jobs.journal import Receipt
from feedline.jobs.phases import open_phase
from feedline.storage.staging import Move, files_of

if TYPE_CHECKING:
    from feedline.storage.s3 import Upload


class _Sent(Receipt, frozen=True):
    upload: str
    part: int
    etag: str


def publish(job: Job, moves: Sequence[Move]) -> None:
    uploaded = _upload(job, moves)
    if job.staging:
        job.staging.publish(moves, job.executor.resources.overwrite, uploaded)


def _upload(job: Job, moves: Sequence[Move]) -> dict[str, Callable[[], None]]:
    """Send the parts of the large files. Returns for each the call that makes it show."""

    def send(task: tuple[str, int]) -> Iterator[_Sent]:
        path, part = task
        upload = uploads[path]
        etag = upload.send(part, storage.open_blob(path))
        _, size = upload.span(part)
        yield _Sent(size, upload.id, part, etag)

    uploads = job.executor.on_rank_zero(lambda: _begin(job, moves))
    if not uploads:
        return {}
    phase = open_phase(job, "upload", _Sent)
    ids = {upload.id for upload in uploads.values()}
    phase = replace(phase, done=[sent for sent in phase.done if sent.upload in ids])
    done = {(sent.upload, sent.part) for sent in phase.done}
    parts = [(path, part) for path, upload in uploads.items() for part in upload.parts]
    tasks = [(path, part) for path, part in parts if (uploads[path].id, part) not in done]
    total = sum(upload.size for upload in uploads.values())
    receipts = phase.run("Uploading", total, send, job.executor.my_share(tasks))
    etags = {(sent.upload, sent.part): sent.etag for sent in receipts}
    return {
        path: partial(upload.finish, [etags[upload.id, part] for part in upload.parts])
        for path, upload in uploads.items()
    }


def _begin(job: Job, moves: Sequence[Move]) -> dict[str, "Upload"]:
    """An upload for each file that reaches its target in parts, by the staged file's path."""
    uploads = {}
    for number, (staged, target) in enumerate(files_of(moves)):
        size = os.path.getsize(staged)
        if storage.needs_parts(target, size):
            uploads[staged] = _open_upload(job, f"upload-{number}", target, size)
    return uploads


def _open_upload(job: Job, name: str, target: str, size: int) -> "Upload":
    """That of an earlier attempt, if S3 still has it, or else a new one."""
    from feedline.storage.s3 import Upload  # imports boto3

    begin = partial(Upload.begin, target, size)
    if not job.remember(name, begin, Upload).is_open():
        job.forget(name)
    return job.remember(name, begin, Upload)
