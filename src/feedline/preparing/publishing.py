"""Putting a job's finished files in place. For S3, all ranks first send the parts."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from feedline import storage
from feedline.preparing.job import Job
from feedline.preparing.journal import Receipt
from feedline.storage.staging import Move, files_of

if TYPE_CHECKING:
    from feedline.storage.s3 import Upload


class _Sent(Receipt, frozen=True):
    upload: str
    part: int
    etag: str


def publish(job: Job, moves: Sequence[Move]) -> None:
    uploaded = _upload(job, moves) if storage.is_remote(job.output) else {}
    if job.stage:
        job.stage.publish(moves, job.team.resources.overwrite, uploaded)


def _upload(job: Job, moves: Sequence[Move]) -> dict[str, Callable[[], None]]:
    def send(task: tuple[str, int]) -> Iterator[_Sent]:
        upload, part = uploads[task[0]], task[1]
        etag = upload.send(part, storage.open_blob(task[0]))
        yield _Sent(upload.span(part)[1], upload.id, part, etag)

    uploads = job.team.on_first(lambda: _begin(job, moves))
    if not uploads:
        return {}
    phase = job.phase("upload", _Sent)
    ids = {upload.id for upload in uploads.values()}
    phase.done = [sent for sent in phase.done if sent.upload in ids]
    done = {(sent.upload, sent.part) for sent in phase.done}
    parts = [(path, part) for path, upload in uploads.items() for part in upload.parts]
    tasks = [(path, part) for path, part in parts if (uploads[path].id, part) not in done]
    total = sum(upload.size for upload in uploads.values())
    receipts = phase.run("Uploading", total, send, job.team.mine(tasks))
    etags = {(sent.upload, sent.part): sent.etag for sent in receipts}
    return {
        path: partial(upload.finish, [etags[upload.id, part] for part in upload.parts])
        for path, upload in uploads.items()
    }


def _begin(job: Job, moves: Sequence[Move]) -> dict[str, "Upload"]:
    """An upload for each large file: that of an earlier attempt, if S3 still has it."""
    from feedline.storage.s3 import MIN_PART_BYTES, Upload

    uploads = {}
    for number, (staged, target) in enumerate(files_of(moves)):
        if (size := os.path.getsize(staged)) > MIN_PART_BYTES:
            name, begin = f"upload-{number}", partial(Upload.begin, target, size)
            if not job.remember(name, begin, Upload).is_open():
                os.unlink(os.path.join(job.scratch, name + ".json"))
            uploads[staged] = job.remember(name, begin, Upload)
    return uploads
