"""Stores other than MinIO, as mocks of their documented behaviour, and AWS by botocore's rules."""

import base64
import gzip
import hashlib
import os
import random
import socket
import zlib

import boto3
import pytest
from support.proxy import Answer, Proxy
from support.s3_mock import BackblazeB2, DirectoryBucket, GoogleStorage, MockS3, RequesterPays

import feedline
from feedline import FeedlineError, storage
from feedline.errors import FeedlineWarning
from feedline.storage import s3, s3_bucket
from feedline.storage.cache import Cache
from feedline.storage.staging import StagingFolder

CONTENT = random.Random(0).randbytes(3000)

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setattr(s3, "MIN_PART_BYTES", 2000)
    with Proxy("http://127.0.0.1:1") as proxy:  # the mock answers all, so nothing goes further
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def store(proxy):
    proxy.fault = MockS3()
    return proxy.fault


@pytest.mark.parametrize("kind", [GoogleStorage, BackblazeB2, RequesterPays, DirectoryBucket])
def test_a_dataset_is_published_found_and_read(proxy, kind, monkeypatch, tmp_path, recwarn):
    store = proxy.fault = kind()
    if kind is RequesterPays:
        monkeypatch.setenv("FEEDLINE_S3_REQUESTER_PAYS", "1")
    documents = [list(range(n, n + 10)) for n in range(150)]
    with feedline.TokenWriter(f"{store.url}/data/web", dtype="uint16") as writer:
        for document in documents:
            writer.add_document(document)
    assert not [key for key in store.objects if key.endswith((".lock", ".probe"))]
    assert storage.glob(f"{store.url}/data/w*.???") == [
        f"{store.url}/data/web.bin",
        f"{store.url}/data/web.idx",
    ]
    assert [row.tolist() for row in feedline.TokenDataset(f"{store.url}/data/web")] == documents
    assert not [warning for warning in recwarn if warning.category is FeedlineWarning]


@pytest.mark.parametrize("kind", [GoogleStorage, BackblazeB2])
def test_anothers_lock_holds_without_a_conditional_put(proxy, kind, tmp_path):
    store = proxy.fault = kind()
    store.put("out.lock", b"another job")
    (tmp_path / "staged").write_bytes(b"x")
    staging = StagingFolder(f"{store.url}/out", str(tmp_path))
    with pytest.raises(FeedlineError, match="Another job is publishing"):
        staging.publish([(str(tmp_path / "staged"), f"{store.url}/out")], overwrite=False)
    staging.close()
    assert [(key, entry[0]) for key, entry in store.objects.items()] == [
        ("out.lock", b"another job")
    ]


def test_nobody_pays_unasked_and_the_refusal_says_how_to(proxy):
    proxy.fault = RequesterPays()
    with pytest.raises(FeedlineError, match="FEEDLINE_S3_REQUESTER_PAYS=1"):
        storage.read_bytes(proxy.fault.put("x", b"content"))


def test_an_output_that_cannot_be_written_is_refused_before_the_work(proxy, store, tmp_path):
    proxy.fault = lambda sent: Answer(403, "AccessDenied") if sent.method == "PUT" else store(sent)
    with pytest.raises(FeedlineError, match="Cannot write in s3://bucket/data: access denied"):
        StagingFolder("s3://bucket/data/web", str(tmp_path))
    storage.check_writable(f"{tmp_path}/new/folder")
    assert os.listdir(tmp_path) == []
    (tmp_path / "file").touch()
    with pytest.raises(FeedlineError, match=r"Cannot write in .*/file: Not a directory"):
        storage.check_writable(f"{tmp_path}/file/folder")


@pytest.mark.parametrize("marker", ["in/raw/", "in/raw", "in/raw_$folder$"])
def test_a_folders_marker_is_no_file(store, marker):
    store.put(marker, b"")
    files = [store.put("in/empty", b""), store.put("in/raw/a", b"x")]
    for name in ("in/raw", "in/raw/"):
        assert not storage.exists(f"{store.url}/{name}")
        assert storage.is_folder(f"{store.url}/{name}")
    assert storage.exists(files[0])
    assert [blob.path for blob in storage.list_blobs(f"{store.url}/in")] == files
    assert storage.glob(f"{store.url}/in/*") == files[:1]
    assert storage.glob(f"{store.url}/in/**") == files


def encoded(digest):
    return base64.b64encode(digest).decode()


CHECKSUMS = {
    "SHA256": {"x-amz-checksum-sha256": encoded(hashlib.sha256(CONTENT).digest())},
    "SHA1": {"x-amz-checksum-sha1": encoded(hashlib.sha1(CONTENT).digest())},
    "CRC32": {"x-amz-checksum-crc32": encoded(zlib.crc32(CONTENT).to_bytes(4, "big"))},
    "MD5": {"x-goog-hash": f"crc32c=AAAAAA==, md5={encoded(hashlib.md5(CONTENT).digest())}"},
}


def fetched(path):
    with storage.open_blob(path).open_local(Cache()) as file:
        return file.read()


@pytest.mark.parametrize("name", CHECKSUMS)
def test_a_damaged_object_never_enters_the_cache(store, name):
    store.object_headers = CHECKSUMS[name]
    with pytest.raises(FeedlineError, match=f"neither copy has the {name}"):
        fetched(store.put("x", CONTENT[:-1] + b"?"))
    assert os.listdir(Cache().folder) == ["feedline.lock"]
    assert fetched(store.put("x", CONTENT)) == CONTENT


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_copy_that_does_not_fit_the_etag_is_fetched_again(proxy, store, tmp_path, in_parts):
    path = store.put("x", CONTENT)
    if in_parts:
        (tmp_path / "x").write_bytes(CONTENT)
        storage.copy_file(str(tmp_path / "x"), path)
    damage = [bytes(len(CONTENT))]

    def damage_once(request):
        answer = store(request)
        if answer.body == CONTENT and damage:
            return Answer(206, headers=answer.headers, body=damage.pop())
        return answer

    proxy.fault = damage_once
    assert fetched(path) == CONTENT
    assert not damage


def test_the_etag_is_checked_where_asking_for_checksums_is_refused(proxy):
    store = proxy.fault = BackblazeB2()
    store.objects["x"] = CONTENT[:-1] + b"?", store.etag(CONTENT)
    with pytest.warns(FeedlineWarning, match="its ETag is not the MD5"):
        fetched(f"{store.url}/x")


def test_an_object_that_google_unpacks_on_the_way_is_refused_with_the_cause(proxy):
    store = proxy.fault = GoogleStorage()
    store.object_headers = {"x-goog-stored-content-encoding": "gzip"}
    path = store.put("in/x", gzip.compress(CONTENT))
    [listed] = storage.list_blobs(f"{store.url}/in")
    for read in (lambda: storage.read_bytes(path), lambda: listed.read(0, 10)):
        with pytest.raises(FeedlineError, match="x is stored with Content-Encoding: gzip"):
            read()


def test_an_etag_that_is_no_md5_does_not_stop_a_read(store, recwarn):
    store.objects["x"] = store.objects["kms"] = CONTENT, f'"{"0" * 32}"'
    with pytest.warns(FeedlineWarning, match="its ETag is not the MD5"):
        assert fetched(f"{store.url}/x") == CONTENT
    store.object_headers = {"x-amz-server-side-encryption": "aws:kms"}
    assert fetched(f"{store.url}/kms") == CONTENT
    assert not [warning for warning in recwarn if warning.category is FeedlineWarning]


@pytest.mark.parametrize(
    ("bucket", "region", "url"),
    [
        ("corpus", "us-east-1", "https://corpus.s3.us-east-1.amazonaws.com/a%20b"),
        ("corpus", "eu-west-3", "https://corpus.s3.eu-west-3.amazonaws.com/a%20b"),
        ("corpus", "ap-east-1", "https://corpus.s3.ap-east-1.amazonaws.com/a%20b"),
        ("corpus", "cn-north-1", "https://corpus.s3.cn-north-1.amazonaws.com.cn/a%20b"),
        ("my.corpus", "us-west-2", "https://s3.us-west-2.amazonaws.com/my.corpus/a%20b"),
    ],
)
def test_on_aws_a_get_is_for_the_regional_host(monkeypatch, bucket, region, url):
    class Recorded(BaseException):
        pass

    class Recorder:
        """Stands in for the transport, so that nothing is sent."""

        def __init__(self, origin, *settings):
            self.origin = origin

        def get(self, target, headers):
            raise Recorded(self.origin + target, headers["Authorization"])

    def no_network(*address, **options):
        pytest.fail(f"a request was meant for {address}")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(s3_bucket, "Transport", Recorder)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", region)
    # For us-east-1 alone, botocore's own default is the global host.
    monkeypatch.setenv("AWS_S3_US_EAST_1_REGIONAL_ENDPOINT", "regional")
    with pytest.raises(Recorded) as caught:
        storage.open_blob(f"s3://{bucket}/a b")
    assert caught.value.args[0] == url
    assert f"/{region}/s3/aws4_request" in caught.value.args[1]

    def record(request, **_):
        raise Recorded(request.url)

    client = boto3.Session(region_name=region).client("s3")
    client.meta.events.register("before-send.s3.GetObject", record)
    with pytest.raises(Recorded) as by_boto3:
        client.get_object(Bucket=bucket, Key="a b")
    assert by_boto3.value.args[0] == url
