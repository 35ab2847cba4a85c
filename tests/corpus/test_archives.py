"""A sound archive gives all its records, and a damaged one gives them too or is an error."""

import bz2
import gzip
import itertools
import lzma
import random

import pytest
import zstandard
from support.commands import jsonl, sentences

from feedline import FeedlineError, storage
from feedline.corpus import compression
from feedline.corpus.blocks import open_corpus
from feedline.corpus.inputs import open_input

COMPRESS = {
    ".gz": lambda content: gzip.compress(content, mtime=0),
    ".bz2": lambda content: bz2.compress(content, 1),
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}
PARTS = [jsonl(sentences(12, seed)) for seed in range(4)]


def text_of(path, content):
    """What every command gets to see. It is not parsed, so no bad record can mask a loss."""
    path.write_bytes(content)
    corpus = open_corpus([open_input(storage.open_blob(str(path)))])
    return b"".join(block.text for block in corpus.all_blocks())


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize(("read_bytes", "chunk_bytes"), [(1, 1 << 20), (7, 5), (1 << 17, 100)])
def test_all_streams_are_read_wherever_the_reads_end(
    tmp_path, monkeypatch, suffix, read_bytes, chunk_bytes
):
    monkeypatch.setattr(compression, "_READ_BYTES", read_bytes)
    monkeypatch.setattr(compression, "_CHUNK_BYTES", chunk_bytes)
    streams = [COMPRESS[suffix](part) for part in [*PARTS[:2], b"", *PARTS[2:]]]
    paddings = [b""] if suffix == ".zst" else [b"", bytes(4), bytes(512)]
    for padding in paddings:
        content = b"".join(stream + padding for stream in streams)
        assert text_of(tmp_path / f"in{suffix}", content) == b"".join(PARTS)


def damaged(whole, stream_ends, draw):
    """A flipped bit at each stream's start, and then damage anywhere."""
    places = [start + byte for start in [0, *stream_ends[:-1]] for byte in range(12)]
    for place in [*places, *draw.sample(range(len(whole)), 150)]:
        yield whole[:place] + bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :]
    near_ends = [end + step for end in stream_ends for step in (-2, -1, 1, 2)]
    for place in [*near_ends, *draw.sample(range(1, len(whole)), 50)]:
        if place not in stream_ends:  # what ends with a stream is a sound archive
            yield whole[:place]
            if whole[place : place + 1] != b"\0":  # or it may be a stream with its padding
                yield whole[:place].ljust(len(whole), b"\0")
            yield whole[:place] + whole[place + draw.randint(1, 99) :]
            yield whole[:place] + draw.randbytes(20) + whole[place:]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_any_damage_gives_all_records_or_an_error(tmp_path, suffix):
    streams = [COMPRESS[suffix](part) for part in PARTS]
    stream_ends = list(itertools.accumulate(map(len, streams)))
    refused = 0
    for content in damaged(b"".join(streams), stream_ends, random.Random(0)):
        try:
            assert text_of(tmp_path / f"in{suffix}", content) == b"".join(PARTS)
        except FeedlineError as error:
            assert f"in{suffix}" in str(error)
            refused += 1
    assert refused > 350


def test_text_that_was_unpacked_on_the_way_keeps_working_under_its_old_name(tmp_path):
    for content in (PARTS[0], b"\xef\xbb\xbf" + PARTS[0], PARTS[0].decode().encode("utf-16")):
        assert text_of(tmp_path / "in.jsonl.gz", content) == PARTS[0]


@pytest.mark.parametrize("suffix", [".bz2", ".xz"])
def test_a_note_after_the_last_stream_is_left_out_with_a_warning(tmp_path, suffix):
    path = tmp_path / f"in{suffix}"
    stream = COMPRESS[suffix](PARTS[0])
    with pytest.warns(UserWarning, match="after the .* archive are left out.*upload done"):
        assert text_of(path, stream + b"upload done\n") == PARTS[0]
    for rest in (b"upload done\n" + stream, PARTS[1], b"x" * 5000, stream[:1], stream[:10]):
        with pytest.raises(FeedlineError, match=r"damaged|cut off"):
            text_of(path, stream + rest)
