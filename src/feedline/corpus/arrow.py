"""Arrow's own files as record batches: streams, as Hugging Face datasets saves, and Feather."""

import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from feedline.corpus.table_faults import refuse_joined_files
from feedline.errors import InputError
from feedline.storage.blobs import Blob

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_CONTINUATION = b"\xff\xff\xff\xff"  # begins each message since Arrow 0.15
_FILE_TAIL = struct.Struct("<i6s")  # the footer's length, and "ARROW1"


def read_batches(blob: Blob) -> Iterator[tuple[Any, float]]:
    """Each batch, and the share of the file that has been read with it."""
    file = blob.stream()
    head = file.peek(6)
    if head.startswith(b"ARROW1"):
        batches = _file_batches(blob, file)
    elif head.startswith(b"FEA1"):
        from pyarrow import feather

        batches = iter(feather.read_table(file, use_threads=False).to_batches())
    else:
        batches = _stream_batches(blob, file)
    for batch in batches:
        yield batch, file.tell() / blob.size


def _file_batches(blob: Blob, file: Any) -> Iterator[Any]:
    reader = pa.ipc.open_file(file, options=_OPTIONS)
    data_end = 0
    for number in range(reader.num_record_batches):
        batch = reader.get_batch(number)
        data_end = max(data_end, file.tell())
        yield batch
    tail_start = blob.size - _FILE_TAIL.size
    footer_bytes, _ = _FILE_TAIL.unpack(blob.read(tail_start, _FILE_TAIL.size))
    refuse_joined_files(blob, range(data_end, tail_start - footer_bytes), seam=b"ARROW1ARROW1\0\0")


def _stream_batches(blob: Blob, file: Any) -> Iterator[Any]:
    """The file may hold several streams. pyarrow would stop after the first, and it takes a stream
    that is cut between two batches for a whole one."""
    end_mark = bytes(4)
    if file.peek(4).startswith(_CONTINUATION):
        end_mark = _CONTINUATION + end_mark
    if not _ends_with(blob, blob.size, end_mark):  # looked at first, to refuse before any work
        raise _no_end_mark(blob, end_mark)
    while file.tell() < blob.size:
        reader = pa.ipc.open_stream(file, options=_OPTIONS)
        data_end = file.tell()
        for batch in reader:
            data_end = file.tell()
            yield batch
        if file.tell() == data_end or not _ends_with(blob, file.tell(), end_mark):
            raise _no_end_mark(blob, end_mark)


def _ends_with(blob: Blob, stop: int, mark: bytes) -> bool:
    return stop >= len(mark) and blob.read(stop - len(mark), len(mark)) == mark


def _no_end_mark(blob: Blob, end_mark: bytes) -> InputError:
    """The format lets a writer leave out the mark. But one that is killed leaves the same bytes."""
    escapes = "".join(f"\\{code:o}" for code in end_mark)
    return InputError(
        f"{blob.path}: the Arrow stream has no end mark, so it was cut off or its writer was not "
        "closed, and rows may be missing. Copy or download it again. If you know that it is whole, "
        f"append the mark: printf '{escapes}' >> FILE"
    )
