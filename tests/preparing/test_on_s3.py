import random
from pathlib import Path

import pytest
from support.commands import files_in, refusal, run
from support.crashing import launch
from support.proxy import Answer

import feedline
from feedline.corpus import blocks


def stored(s3, folder):
    return {key.removeprefix(folder): s3.get(key) for key in s3.keys() if key.startswith(folder)}  # noqa: SIM118


def without_paths(files):
    return {name: content for name, content in files.items() if "manifest" not in name}


def test_every_job_reads_and_writes_s3_on_three_ranks(s3, prepare, corpus, tokenizer):
    for name, content in files_in(corpus).items():
        s3.put(f"raw é/{name}", content)
    remote = s3.put("tokenizer.json", tokenizer.read_bytes())
    jobs = [
        (
            ["prepare", "--shuffle", "--tokenizer"],
            [tokenizer, corpus],
            [remote, f"{s3.url}/raw é"],
            "a",
        ),
        (["shuffle", "--seed", 1, "--shards", 2], [corpus], [f"{s3.url}/raw é/*.jsonl*"], "b"),
        (["merge"], ["out/a", "out/a"], [f"{s3.url}/out/a", f"{s3.url}/out/a*"], "c"),
    ]
    for words, here, there, name in jobs:
        run(*words, *here, "-o", f"out/{name}")
        statuses, texts = launch(
            [*words, *there, "-o", f"{s3.url}/out/{name}", "--scratch", "temp"], 3
        )
        assert statuses == [0, 0, 0], texts
    assert without_paths(stored(s3, "out/")) == without_paths(files_in("out"))
    assert not files_in("temp")
    run("verify", f"{s3.url}/out/c")
    assert f"{s3.url}/raw é/" in run("inspect", f"{s3.url}/out/c", "--document", 0).out
    assert "152 records" in run("index", f"{s3.url}/raw é/a.jsonl").out
    assert feedline.JsonlDataset(f"{s3.url}/raw é/a.jsonl")[-1] == {"text": "end"}


def test_a_dataset_is_replaced_only_on_request_and_then_whole(s3, prepare, corpus):
    prefix = f"{s3.url}/out"
    prepare(corpus, output=prefix)
    before = stored(s3, "")
    assert "--overwrite" in prepare(corpus, "--count", 1, output=prefix, call=refusal)
    s3.put("out.lock", b"another job")
    assert "is publishing" in prepare(
        corpus, "--overwrite", "--scratch", "t", output=prefix, call=refusal
    )
    s3.client.delete_object(Bucket=s3.name, Key="out.lock")
    assert stored(s3, "") == before
    with feedline.TokenWriter(prefix, overwrite=True) as writer:
        writer.add_document([1, 2])
    assert sorted(s3.keys()) == ["out.bin", "out.idx"]
    assert feedline.TokenDataset(prefix)[0].tolist() == [1, 2]


@pytest.mark.parametrize("refused", ["out.lock", "out.idx"])
def test_a_failed_publishing_gives_no_right_to_replace_a_later_dataset(
    s3, proxy, prepare, corpus, refused
):
    prefix, denied = f"{s3.url}/out", Answer(403, "AccessDenied")
    proxy.fault = lambda sent: denied if sent.method == "PUT" and refused in sent.path else None
    assert "access denied" in prepare(corpus, "--scratch", "t", output=prefix, call=refusal)
    proxy.fault = lambda sent: None
    s3.client.delete_object(Bucket=s3.name, Key="out.lock")
    with feedline.TokenWriter(prefix) as writer:
        writer.add_document([1, 2])
    before = stored(s3, "")
    assert "--overwrite" in prepare(corpus, "--scratch", "t", output=prefix, call=refusal)
    assert stored(s3, "") == before


def test_a_job_that_still_holds_its_lock_finishes_publishing(s3, proxy, prepare, corpus):
    prefix, denied = f"{s3.url}/out", Answer(403, "AccessDenied")
    proxy.fault = lambda sent: denied if sent.method == "DELETE" and ".lock" in sent.path else None
    assert "access denied" in prepare(corpus, "--scratch", "t", output=prefix, call=refusal)
    proxy.fault = lambda sent: None
    expected = stored(s3, "")
    del expected["out.lock"]
    prepare(corpus, "--scratch", "t", output=prefix)
    assert stored(s3, "") == expected


def test_a_multipart_upload_resumes_after_kills_and_shows_nothing_until_whole(s3, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4 << 20)
    draw = random.Random(0)
    Path("in").write_text("".join(draw.randbytes(5000).hex() + "\n" for _ in range(3600)))
    run("shuffle", "in", "-o", "out", "--seed", 1)
    words = ["shuffle", s3.put("in", Path("in").read_bytes()), "-o", f"{s3.url}/out", "--seed", 1]
    words += ["--scratch", "temp", "--workers", 1]
    for ranks, after, kill_at in (3, "scatter", 3), (2, "write", 3), (1, "upload", 1):
        assert -9 in launch(words, ranks, kill_at, after=f"temp/*/*/{after}-*.journal")[0]
        assert "out" not in s3.keys()  # noqa: SIM118
    statuses, texts = launch(words, 3)
    assert statuses == [0, 0, 0]
    assert s3.get("out") == Path("out").read_bytes()
    assert "were done before" in texts[0].split("Uploading")[1]
    assert sorted(s3.keys()) == ["in", "out"]
    # A kill just after S3 opened an upload leaves that one behind, but never one with parts.
    # Without a prefix, MinIO lists the uploads of other buckets too.
    for left in s3.client.list_multipart_uploads(Bucket=s3.name, Prefix="out").get("Uploads", []):
        assert "Parts" not in s3.client.list_parts(
            Bucket=s3.name, Key="out", UploadId=left["UploadId"]
        )
